"""`Batch` and `TupleBatch`: named values whose held fields stay on the CPU.

Neither is a dict, list or tuple, because DDP moves every tensor in those and ignores `.to()`. And what a batch
knows about its fields lives on a cached subclass, because frameworks rebuild it as `type(batch)(values)`.
"""

import functools
import inspect
import operator
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, MutableMapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree as pytree

from gpuloader._dtypes import short_name
from gpuloader._errors import check_version, unknown_name
from gpuloader._types import DeviceLike

_Self = TypeVar("_Self", bound="Named")
_SEQUENCE_METHODS = frozenset({"count", "index"})
"""The methods that a field of the same name hides, as on a namedtuple."""


class Geometry(NamedTuple):
    """How to read one value of a batch, and how it belongs with the others. Pickled batches hold these in order."""

    batch_axis: int | None = 0
    """None if the value is packed or in rows."""
    time_axis: int | None = None
    """Set for a field with one ragged axis."""
    left: bool = False
    """Whether the padding comes before the real steps."""
    field: Any = None
    """The sequence that the value holds or describes."""
    surplus: int = 0
    """How many more elements the batch axis has than there are samples."""
    kind: str = "array"
    """`"array"` for the sequence itself, or what describes it, such as `"lengths"` or `"mask"`."""
    name: str = ""
    """The value's dotted name in its own batch, which may since have been put inside another batch."""
    leader: Any = None
    """The sequence that `field` is aligned with, or else `field` itself."""
    rate: int = 1
    """The steps to each step of the leader."""
    in_rows: bool = False
    step_shape: tuple[int, ...] | None = None
    pad_value: str | None = None
    """What the padding holds, unless it is complex. The number is kept as text, since NaN would equal nothing."""
    pad_to: int | None = None
    pad_to_multiple: int = 1
    few_widths: bool = False
    """Whether a crop or `num_shapes` holds the padded length to a few values."""
    twins: tuple[str, ...] = ()
    """The fields, `field` among them, that are equally long in every sample but not aligned."""
    sample_rate: int | None = None
    """The rate that the dataset declared for a waveform. Only `preview` trusts it, and pickled batches leave it out."""

    @property
    def is_packed(self) -> bool:
        return self.batch_axis is None and not self.in_rows


PLAIN = Geometry()


class Traits(NamedTuple):
    """What a batch's class knows about its fields."""

    names: tuple[str, ...] = ()
    """The names of a `TupleBatch`'s positions."""
    held: frozenset[Any] = frozenset()
    geometries: tuple[tuple[Any, Geometry], ...] = ()
    """Each value's name and geometry, where that is not `PLAIN`."""
    namedtuple: type | None = None
    """The user's class, a namedtuple or another container, whose own methods and properties the batch borrows."""

    def geometry(self, name: Any) -> Geometry:
        for key, geometry in self.geometries:
            if key == name:
                return geometry
        return PLAIN


class Named:
    """What the two kinds of batch have in common."""

    __slots__ = ("_values",)
    _values: Any
    _traits: ClassVar[Traits] = Traits()

    @classmethod
    def _around(cls: type[_Self], values: Any) -> _Self:
        """Return a batch that owns the given dict or list, at half the constructor's cost."""
        batch = object.__new__(cls)
        _set_values(batch, values)
        return batch

    def _items(self) -> Iterable[tuple[Any, Any]]:
        raise NotImplementedError

    def _map(self: _Self, change: Callable[[Any, Any], Any]) -> _Self:
        """Return a batch of the same class, with `change(name, value)` for each value."""
        raise NotImplementedError

    @property
    def batch_size(self) -> int:
        """The number of samples, wherever the batch axis is."""
        count = self._count()
        if count is None and len(self._values):
            raise ValueError("nothing in this batch tells its size; add a field's lengths to the outputs")
        return count or 0

    def _count(self) -> int | None:
        for name, value in self._items():
            if isinstance(value, list):
                return len(value)
            if isinstance(value, Named) and (count := value._count()) is not None:
                return count
            if isinstance(value, torch.Tensor | np.ndarray) and value.ndim:
                geometry = self._traits.geometry(name)
                if geometry.batch_axis is not None:
                    return value.shape[geometry.batch_axis] - geometry.surplus
        return None

    def to(self: _Self, *args: Any, **options: Any) -> _Self:
        """Return the batch moved and cast as by `Tensor.to`. Held fields stay on the CPU, and only floats are cast.

        Args:
            args: A device, a floating-point dtype, both, or a tensor whose device and dtype to take.
            options: `device` and `dtype` by name, and `Tensor.to`'s other options, such as `non_blocking`.
        """
        device, dtype = options.pop("device", None), options.pop("dtype", None)
        for arg in args:
            if isinstance(arg, torch.Tensor):
                device, dtype = arg.device, arg.dtype
            elif isinstance(arg, torch.dtype):
                dtype = arg
            elif isinstance(arg, bool):
                options["copy" if "non_blocking" in options else "non_blocking"] = arg
            elif arg is not None:
                device = arg
        if dtype is not None and not dtype.is_floating_point:
            raise TypeError(f"a batch casts its floating-point fields only, so not to {dtype}; cast one field")

        def move(name: Any, tensor: torch.Tensor, held: bool) -> torch.Tensor:
            cast = dtype if tensor.is_floating_point() else None
            return tensor.to(device=None if held else device, dtype=cast, **options)

        return self._map_tensors(move)

    def cuda(self: _Self, device: DeviceLike | None = None, non_blocking: bool = False) -> _Self:
        """Return the batch on a GPU. Held fields stay on the CPU.

        Args:
            device: The GPU. Defaults to the current one.
            non_blocking: Whether the host goes on while pinned tensors are copied.
        """
        return self._map_tensors(lambda _, tensor, held: tensor if held else tensor.cuda(device, non_blocking))

    def cpu(self: _Self) -> _Self:
        """Return the batch with every tensor on the CPU."""
        return self._map_tensors(lambda _, tensor, held: tensor.cpu())

    def numpy(self: _Self) -> _Self:
        """Return a batch of numpy arrays. A tensor on the CPU and its array use the same memory."""
        return self._map_tensors(_to_numpy)

    def pin_memory(self: _Self) -> _Self:
        """Return the batch with its CPU tensors page-locked. Tensors on other devices are left as they are."""
        return self._map_tensors(lambda _, tensor, held: tensor.pin_memory() if tensor.is_cpu else tensor)

    def _map_tensors(self: _Self, change: Callable[[Any, torch.Tensor, bool], Any], held: bool = False) -> _Self:
        return self._map(lambda name, value: visit(change, name, value, held or name in self._traits.held))

    def __getattr__(self, name: str) -> Any:
        if name == "_values" or name.startswith("__"):
            raise AttributeError(name)
        for key, value in self._items():
            if key == name:
                return value
        if self._traits.namedtuple is not None and hasattr(self._traits.namedtuple, name):
            borrowed = inspect.getattr_static(self._traits.namedtuple, name)
            return borrowed.__get__(self, self._traits.namedtuple) if hasattr(borrowed, "__get__") else borrowed
        # Python adds the nearest match from __dir__.
        names = [key for key, _ in self._items()]
        raise AttributeError(f"the batch has no field {name!r}{self._how_to_add(name)}; it has {names}")

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(type(self), name) and name not in _SEQUENCE_METHODS.intersection(self._traits.names):
            raise AttributeError(f"{name!r} belongs to the batch itself; set the field with batch[{name!r}]")
        self[name] = value

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *(name for name, _ in self._items() if isinstance(name, str))]

    def __copy__(self: _Self) -> _Self:
        return self._map(lambda _, value: value)

    def __reduce__(self) -> tuple[Any, ...]:
        """Return version 2 of a pickled batch, which names no class but the public one."""
        cls = type(self)
        if "_traits" not in vars(cls):
            return cls, (self._values.copy(),)
        names, held, geometries, _ = self._traits
        plain = {"names": names, "held": list(held), "layouts": [(key, *each[:-1]) for key, each in geometries]}
        return cls.__base__, (), {"version": 2, "values": self._values.copy(), **plain}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] != 1:
            check_version("pickled batch", state["version"], 2)
        geometries = tuple((key, Geometry(*geometry)) for key, *geometry in state["layouts"])
        traits = Traits(
            state["names"], frozenset(state["held"]), migrated(geometries) if state["version"] == 1 else geometries
        )
        object.__setattr__(self, "__class__", batch_class(cast(Any, type(self)), traits))
        object.__setattr__(self, "_values", state["values"])

    def __repr__(self) -> str:
        held = self._traits.held
        entries = (f"{name}: {_describe(value, name in held)}" for name, value in self._items())
        return f"{type(self).__name__}({', '.join(entries)})"

    def _inside(self, name: Any) -> tuple[Any, str] | None:
        """Return the nested batch that a dotted name such as `"target.mel"` leads into, and the name there."""
        if isinstance(name, str) and "." in name:
            for key, value in self._items():
                if isinstance(value, Named) and name.startswith(f"{key}."):
                    return value, name[len(f"{key}.") :]
        return None

    def _has(self, name: Any) -> bool:
        inside = self._inside(name)
        return any(key == name for key, _ in self._items()) or (inside is not None and inside[0]._has(inside[1]))

    def _nested(self, name: Any) -> Any:
        if (inside := self._inside(name)) is None:
            raise KeyError(self._unknown(name))
        return inside[0][inside[1]]

    def _unknown(self, name: Any) -> str:
        return unknown_name("field", name, (key for key, _ in self._items())) + self._how_to_add(name)

    def _how_to_add(self, name: Any) -> str:
        field, _, suffix = str(name).rpartition("_")
        could_add = suffix in ("lengths", "mask") and self._has(field)
        return f" (if {field!r} is a sequence, list {name!r} in outputs= to get it)" if could_add else ""


_set_values = vars(Named)["_values"].__set__


class Batch(Named, MutableMapping[Any, Any]):
    """A batch of mapping or dataclass samples. Each field is an item, and an attribute unless a method has its name.

    Args:
        values: The fields, as a mapping or as pairs of name and value.
        named: More fields, by name.
    """

    __module__ = "gpuloader"
    __slots__ = ()
    _values: dict[Any, Any]

    def __init__(self, values: Any = (), /, **named: Any) -> None:
        object.__setattr__(self, "_values", dict(values, **named))

    def __getitem__(self, name: Any) -> Any:
        return self._values[name] if name in self._values else self._nested(name)

    def __setitem__(self, name: Any, value: Any) -> None:
        holder, key = self._holder(name)
        holder[key] = value

    def __delitem__(self, name: Any) -> None:
        holder, key = self._holder(name)
        del holder[key]

    def _holder(self, name: Any) -> tuple[Any, Any]:
        return (None if name in self._values else self._inside(name)) or (self._values, name)

    def __delattr__(self, name: str) -> None:
        if name not in self._values:
            raise AttributeError(self._unknown(name))
        del self._values[name]

    def __contains__(self, name: object) -> bool:
        return name in self._values or self._has(name)

    def get(self, name: Any, default: Any = None) -> Any:
        """Return a field, as `dict.get` does.

        Args:
            name: The field's name, with dots for a nested field.
            default: What to return if the batch has no such field.
        """
        return self[name] if name in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[Any]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    # The dict's own views, which torch.compile can trace.

    def keys(self) -> KeysView[Any]:
        """Return the names of the fields, in order."""
        return self._values.keys()

    def values(self) -> Any:
        """Return the fields, in order."""
        return self._values.values()

    def items(self) -> ItemsView[Any, Any]:
        """Return each field with its name, in order."""
        return self._values.items()

    def copy(self) -> "Batch":
        """Return a new batch that holds the same tensors, as `dict.copy` does."""
        return type(self)(self._values)

    def _items(self) -> Iterable[tuple[Any, Any]]:
        return self.items()

    def _map(self, change: Callable[[Any, Any], Any]) -> "Batch":
        return type(self)({name: change(name, value) for name, value in self.items()})


class TupleBatch(Named, Sequence[Any]):
    """A batch of tuple samples. It unpacks like a tuple, and its fields can also be read by name.

    Args:
        values: The fields, in order.
    """

    __module__ = "gpuloader"
    __slots__ = ()
    _values: list[Any]

    def __init__(self, values: Iterable[Any] = (), /) -> None:
        object.__setattr__(self, "_values", list(values))

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            if torch.compiler.is_compiling():  # The compiler cannot trace the making of a class.
                return tuple(self._values[key])
            return batch_class(TupleBatch, self._traits._replace(names=self.keys()[key], namedtuple=None))(
                self._values[key]
            )
        if not isinstance(key, str):
            return self._values[key]
        names = self.keys()
        return self._values[names.index(key)] if key in names else self._nested(key)

    def __setitem__(self, key: int | str, value: Any) -> None:
        if isinstance(key, slice):
            raise TypeError("a TupleBatch keeps its length; assign its fields one at a time")
        if not isinstance(key, str) or key in self.keys():
            self._values[self.keys().index(key) if isinstance(key, str) else key] = value
        elif (inside := self._inside(key)) is not None:
            inside[0][inside[1]] = value
        else:
            raise KeyError(f"a TupleBatch cannot grow: {self._unknown(key)}")

    def __iter__(self) -> Iterator[Any]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def keys(self) -> tuple[str, ...]:
        """Return the names of the positions, which lets `model(**batch)` work."""
        names, count = self._traits.names, len(self._values)
        return names if len(names) == count else tuple(str(position) for position in range(count))

    # A namedtuple's methods, since torch's loader makes a namedtuple of namedtuple samples.

    @property
    def _fields(self) -> tuple[str, ...]:
        return self.keys()

    def _asdict(self) -> dict[str, Any]:
        return dict(self._items())

    def _replace(self, /, **values: Any) -> "TupleBatch":
        for name in values.keys() - self.keys():
            raise ValueError(self._unknown(name))
        return self._map(values.get)

    @classmethod
    def _make(cls, values: Iterable[Any]) -> "TupleBatch":
        return cls(values)

    def _items(self) -> Iterable[tuple[Any, Any]]:
        return zip(self.keys(), self._values, strict=True)

    def _map(self, change: Callable[[Any, Any], Any]) -> "TupleBatch":
        return type(self)([change(name, value) for name, value in self._items()])


@functools.cache
def batch_class(base: type[Named], traits: Traits) -> Any:
    """Return the subclass of `base` whose instances have the given traits."""
    cls = type(base.__name__, (base,), {"__slots__": (), "__module__": base.__module__, "_traits": traits})
    for name in _SEQUENCE_METHODS.intersection(traits.names):
        setattr(cls, name, property(operator.itemgetter(name)))
    if traits.namedtuple is not None and base is TupleBatch and issubclass(traits.namedtuple, tuple):
        for name in added_names(traits.namedtuple).intersection(each for each in dir(base) if each[0] != "_"):
            setattr(cls, name, property(functools.partial(_as_on_the_namedtuple, name)))
    _register(cls)
    return cls


def _as_on_the_namedtuple(name: str, batch: Any) -> Any:
    """Return the namedtuple's attribute for a name that a batch has too, such as `to`. The user's wins under torch."""
    return getattr(batch._traits.namedtuple._make(batch), name)


def migrated(geometries: tuple[tuple[Any, Geometry], ...]) -> tuple[tuple[Any, Geometry], ...]:
    """Return the geometries of a batch that was pickled before version 2, in the present form.

    In place of `field`, the old ones have the key of the lengths, or False if those do not tell where a sample begins.
    """
    found = dict(geometries)
    for key, old in geometries:
        if old.time_axis is not None:
            field = str(old.field or key)
            found[key] = old._replace(field=field, leader=field, rate=2 if old.field is False else 1)
            found |= {old.field: Geometry(field=field, kind="lengths", leader=field)} if old.field else {}
    return tuple(found.items())


@functools.lru_cache(maxsize=64)
def added_names(namedtuple: Any) -> frozenset[str]:
    """Return the attributes that the user gave a namedtuple, and those of its fields that a batch's methods hide."""
    names = {name for cls in namedtuple.__mro__ if cls is not tuple for name in vars(cls) if not name.startswith("__")}
    stock = {*namedtuple._fields, "_fields", "_field_defaults", "_make", "_replace", "_asdict"}
    return frozenset(names - stock | {*namedtuple._fields}.intersection(dir(TupleBatch)) - _SEQUENCE_METHODS)


def _register(cls: type[Any]) -> None:
    """Let pytree, and so torch.compile, torch.export and vmap, look inside instances of `cls`."""
    is_mapping = issubclass(cls, Batch)
    key = pytree.MappingKey if is_mapping else pytree.SequenceKey

    def flatten(batch: Any) -> tuple[list[Any], Any]:
        return (list(batch.values()), list(batch)) if is_mapping else (list(batch), None)

    def unflatten(values: Iterable[Any], names: Any) -> Any:
        return cls(zip(names, values, strict=True) if is_mapping else values)

    def flatten_with_keys(batch: Any) -> tuple[list[tuple[Any, Any]], Any]:
        values, names = flatten(batch)
        return list(zip(map(key, names or range(len(values))), values, strict=True)), names

    pytree.register_pytree_node(cls, flatten, unflatten, flatten_with_keys_fn=flatten_with_keys)


def visit(change: Callable[[Any, torch.Tensor, bool], Any], name: Any, value: Any, held: bool) -> Any:
    """Apply `change` to the tensors in `value`. A container without any is returned as it is."""
    if isinstance(value, torch.Tensor):
        return change(name, value, held)
    if isinstance(value, Named):
        return value._map_tensors(change, held)
    if isinstance(value, PackedSequence):  # Its batch sizes belong on the CPU.
        return PackedSequence(*(visit(change, name, part, held or part is value.batch_sizes) for part in value))
    if not isinstance(value, list | tuple | dict) or (isinstance(value, list) and _is_text(value)):
        return value
    kinds = (torch.Tensor, Named, PackedSequence)
    leaves, spec = pytree.tree_flatten(value, is_leaf=lambda each: isinstance(each, kinds))
    if not any(isinstance(leaf, kinds) for leaf in leaves):
        return value
    changed = [visit(change, name, leaf, held) if isinstance(leaf, kinds) else leaf for leaf in leaves]
    return pytree.tree_unflatten(changed, spec)


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Return every tensor in a batch or any other value, however deeply it is nested."""
    found: list[torch.Tensor] = []

    def note(name: Any, tensor: torch.Tensor, held: bool) -> torch.Tensor:
        found.append(tensor)
        return tensor

    for each in [each for _, each in value._items()] if isinstance(value, Named) else (value,):
        if isinstance(each, torch.Tensor):
            found.append(each)
        else:
            visit(note, None, each, False)
    return found


def _is_text(values: list[Any]) -> bool:
    return {str}.issuperset(map(type, values))


def _to_numpy(name: Any, tensor: torch.Tensor, held: bool) -> Any:
    try:
        return tensor.detach().cpu().numpy(force=True)
    except TypeError as error:
        raise TypeError(
            f"field {name!r} is {tensor.dtype}, which numpy lacks; call batch.to(torch.float32).numpy()"
        ) from error


def _describe(value: Any, held: bool) -> str:
    if isinstance(value, torch.Tensor):
        return f"{short_name(value.dtype)}{list(value.shape)} {value.device}{' held' if held else ''}"
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)} numpy"
    return f"list[{len(value)}]" if isinstance(value, list) else repr(value)


_register(Batch)
_register(TupleBatch)
torch.serialization.add_safe_globals([Batch, TupleBatch])  # For torch.load's default, weights_only.
