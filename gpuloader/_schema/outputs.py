"""What a batch holds, in which containers and under which names."""

import collections
import dataclasses
import functools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeAlias

from torch.utils.data import get_worker_info

from gpuloader._batch import PLAIN, Batch, Geometry, Traits, TupleBatch, added_names, batch_class
from gpuloader._errors import DataError, unknown_name
from gpuloader._field import Field, leader_of
from gpuloader._schema.declared import name_of
from gpuloader._schema.spec import HELD, RAGGED, Spec, Target
from gpuloader._schema.structure import Node, as_mapping


@dataclasses.dataclass(frozen=True)
class Output:
    """One value of a batch: a field, or its lengths, mask and so on."""

    name: str
    kind: Literal["array", "objects", "lengths", "mask", "cu_seqlens", "max_length", "positions", "segments", "index"]
    field: str = ""
    target: Target = HELD
    geometry: Geometry = PLAIN
    pad_value: bytes | None = None
    """This output's own padding, if it is not padded as the field's other copies are."""


@dataclasses.dataclass(frozen=True)
class Branch:
    """A container of outputs, which becomes a `Batch` or a `TupleBatch`."""

    kind: Literal["mapping", "tuple"]
    keys: tuple[Any, ...]
    children: tuple["Output | Branch", ...]
    namedtuple: type | None = None
    """The samples' class, if it has methods of the user's own."""

    @property
    def batch_class(self) -> Any:
        """The subclass of `Batch` or `TupleBatch` that knows these outputs."""
        outputs = {key: each for key, each in zip(self.keys, self.children, strict=True) if isinstance(each, Output)}
        traits = Traits(
            self.keys if self.kind == "tuple" else (),
            frozenset(key for key, each in outputs.items() if each.target.held and each.kind not in _NOT_TENSORS),
            tuple((key, each.geometry) for key, each in outputs.items() if each.geometry != PLAIN),
            self.namedtuple,
        )
        return batch_class(TupleBatch if self.kind == "tuple" else Batch, traits)


Tree: TypeAlias = Output | Branch

Outputs: TypeAlias = Sequence[Any] | Mapping[str, Any]
"""The user's `outputs`: names or positions, or a mapping to them from the names that the batch is to have."""

VALUES = ("array", "objects")
"""The kinds of output that are a field itself. Batches derive the others."""

_SAMPLE_INDEX = Output("sample_index", "index")
_NOT_TENSORS = ("objects", "max_length")
_TUPLE_BATCH_METHODS = frozenset(dir(TupleBatch)) - {"batch_size", "count", "index"}
_OF_ROWS = ("positions", "segments", "cu_seqlens", "max_length")


def walk(tree: Tree) -> Iterator[Output]:
    if isinstance(tree, Output):
        yield tree
    else:
        for child in tree.children:
            yield from walk(child)


def output_at(tree: Tree, key: str | int) -> Output | None:
    """Return the output under this name or position of a batch, or None. A bare output has every name."""
    if isinstance(tree, Output):
        return tree
    return next((output for output in walk(tree) if output.name == name_of(key, tree)), None)


def with_methods(cls: Any) -> type | None:
    """Return `cls` if it is a namedtuple to which the user has added methods, and which can be pickled if need be."""
    if not (hasattr(cls, "_fields") and issubclass(cls, tuple) and added_names(cls)):
        return None
    return _if_portable(cls)


def borrowed_class(container: Any, maker: str) -> type | None:
    """Return the class whose methods a batch borrows from `container`. Refuse attributes that a batch would lose."""
    cls = type(container)
    if cls.__module__ in ("builtins", "collections", "gpuloader") or hasattr(cls, "_fields"):
        return with_methods(cls)
    items = [each.name for each in dataclasses.fields(container)] if dataclasses.is_dataclass(container) else []
    keys = list(as_mapping(container) or ())
    lost = [
        name
        for name, value in getattr(container, "__dict__", {}).items()
        if not name.startswith("_")
        and name not in (*items, *keys)
        and not (isinstance(value, Mapping) and list(value) == keys)  # Where it keeps its items.
    ]
    if lost:
        raise DataError(
            f"the {maker} gives a {cls.__name__}, which becomes one of gpuloader's batches so that each field stays on "
            f"its device, and would lose {', '.join(lost)}. Make each an item, or return a plain dict or tuple."
        )
    added = {name for name in dir(cls) if not name.startswith("_")} - {*items, *dir(dict), *dir(list), *dir(Batch)}
    return _if_portable(cls) if added else None


def _if_portable(cls: type) -> type | None:
    importable = getattr(sys.modules.get(cls.__module__), cls.__qualname__, None) is cls
    return cls if importable or get_worker_info() is None else None


def check_names(tree: Tree) -> None:
    """Refuse any namedtuple in `tree` that uses a name which `TupleBatch` needs for itself."""
    if isinstance(tree, Branch):
        check_namedtuple(tree.namedtuple, "Rename it, or choose what batches hold, and their names, with outputs=.")
        for child in tree.children:
            check_names(child)


def check_namedtuple(cls: Any, advice: str) -> None:
    if hasattr(cls, "_fields"):
        for name in added_names(cls) & {"keys", *_TUPLE_BATCH_METHODS.intersection(cls._fields)}:
            raise DataError(
                f"{cls.__name__} has {name!r}, but its batch is a TupleBatch, which needs that method. {advice}"
            )


def assembler(tree: Tree, order: Sequence[Output]) -> Callable[[Sequence[Any]], Any]:
    """Return a function that makes a batch from a list of its values, which come in `order`."""
    return _assembler(tree, {output: place for place, output in enumerate(order)})


def _assembler(tree: Tree, places: Mapping[Any, int]) -> Callable[[Sequence[Any]], Any]:
    if isinstance(tree, Output):
        return operator.itemgetter(places[tree])
    keys, wrap = tree.keys, tree.batch_class._around
    if len(keys) > 1 and all(isinstance(child, Output) for child in tree.children):
        pick: Callable[[Sequence[Any]], Iterable[Any]] = operator.itemgetter(*map(places.get, tree.children))
    else:
        children = [_assembler(child, places) for child in tree.children]

        def pick(values: Sequence[Any]) -> Iterable[Any]:
            return [child(values) for child in children]

    if tree.kind == "tuple":
        return lambda values: wrap(list(pick(values)))
    return lambda values: wrap(dict(zip(keys, pick(values))))  # noqa: B905


def arrange(structure: Node, fields: Mapping[str, Field], specs: Mapping[str, Spec], outputs: Outputs | None) -> Tree:
    """Return a batch's tree: that of the samples with lengths and masks added, or the flat one of `outputs`."""
    if outputs is None:
        tree, _ = _default(structure, fields, specs)
        _check_unique([output.name for output in walk(tree)])
        return tree
    check_outputs(outputs)
    names = by_batch_name(outputs, structure)
    chosen = _selected(structure, fields, specs, list(names.values()))
    renames = (functools.partial(_renamed, old, new) for new, old in names.items())
    return Branch(
        "mapping" if structure.kind == "mapping" else "tuple", tuple(names), tuple(map(with_leaves, chosen, renames))
    )


def by_batch_name(outputs: Outputs, container: Node | Tree | None = None) -> dict[str, str]:
    """Return a mapping from each name in the batch to the name of what it holds."""
    if isinstance(outputs, Mapping):
        return {name: name_of(key, container) for name, key in outputs.items()}
    names = [name_of(key, container) for key in outputs]
    if len(set(names)) < len(names):
        raise DataError(f"outputs has {max(names, key=names.count)!r} more than once; list it once")
    return {name: name for name in names}


def check_outputs(outputs: Any) -> None:
    renames = isinstance(outputs, Mapping) and all(isinstance(name, str) and name for name in outputs)
    if not (renames or isinstance(outputs, Sequence)) or isinstance(outputs, str) or not outputs:
        raise DataError(
            "outputs must be a sequence of names, such as ('mel', 'mel_lengths'), or a mapping from new names to "
            f"old, such as {{'labels': 'label'}}; found {outputs!r}"
        )


def with_leaves(tree: Tree, changed: Callable[[Output], Output]) -> Tree:
    """Return the tree with `changed(output)` in the place of each output."""
    if isinstance(tree, Output):
        return changed(tree)
    return dataclasses.replace(tree, children=tuple(with_leaves(child, changed) for child in tree.children))


def _renamed(old: str, new: str, output: Output) -> Output:
    name, geometry = new + output.name.removeprefix(old), output.geometry
    return dataclasses.replace(output, name=name, geometry=geometry._replace(name=geometry.name and name))


def with_geometries(tree: Tree, changed: Callable[[Geometry], Geometry]) -> Tree:
    """Return the tree with `changed(geometry)` as the geometry of each sequence's values."""

    def changed_output(output: Output) -> Output:
        is_sequence = output.kind == "array" and output.geometry.field is not None
        return dataclasses.replace(output, geometry=changed(output.geometry)) if is_sequence else output

    return with_leaves(tree, changed_output)


def pruned(tree: Tree, keeps: Callable[[Output], bool]) -> Tree:
    """Return the tree with only the outputs that `keeps` picks, and without the containers that this leaves empty."""
    if isinstance(tree, Output):
        return tree
    kept = {key: child for key, child in zip(tree.keys, tree.children, strict=True) if any(map(keeps, walk(child)))}
    namedtuple = tree.namedtuple if len(kept) == len(tree.keys) else None
    return Branch(tree.kind, tuple(kept), tuple(pruned(child, keeps) for child in kept.values()), namedtuple)


def unordered(tree: Tree) -> Any:
    """Return a value that is equal for trees which differ only in the order of their mappings' keys."""
    if isinstance(tree, Output):
        return tree.name, tree.kind, tree.field, tree.pad_value
    children = [(key, unordered(child)) for key, child in zip(tree.keys, tree.children, strict=True)]
    return dict(children) if tree.kind == "mapping" else children


def _default(node: Node, fields: Mapping[str, Field], specs: Mapping[str, Spec]) -> tuple[Tree, list[Output]]:
    """Return the tree of `node`, and the lengths, masks and so on that the nearest mapping around it must hold."""
    if node.kind == "leaf":
        name, spec = node.name, specs.get(node.name)
        if spec is None:
            return Output(name, "objects", name), []
        geometry = geometry_of(name, fields[name], specs)
        added = [output for output, wanted in _additions(name, fields[name], spec, geometry) if wanted]
        return Output(name, "array", name, spec.target, geometry), added
    trees = [_default(child, fields, specs) for child in node.children]
    children, added = tuple(tree for tree, _ in trees), [each for _, more in trees for each in more]
    if node.kind == "tuple":
        return Branch("tuple", node.keys, children, with_methods(node.container)), added
    keys = (*node.keys, *(output.name.removeprefix(f"{node.name}.") for output in added))
    _check_unique(keys)
    return Branch("mapping", keys, (*children, *added)), []


def _selected(
    structure: Node, fields: Mapping[str, Field], specs: Mapping[str, Spec], names: Sequence[str]
) -> tuple[Tree, ...]:
    asked = set(names)
    present = [(node.name, _default(node, fields, specs)[0]) for node in structure.nodes() if node.name in asked]
    spare: dict[str, Tree] = {_SAMPLE_INDEX.name: _SAMPLE_INDEX}
    for name, spec in specs.items():
        for output, wanted in _additions(name, fields[name], spec, geometry_of(name, fields[name], specs)):
            if wanted:
                present.append((output.name, output))
            else:
                spare[output.name] = output
    _check_unique([name for name, _ in present if name in asked])
    choices = spare | dict(present)
    for name in names:
        if name not in choices:
            raise DataError(_why_not_made(name, fields, specs) or unknown_name("output", name, {**fields, **choices}))
    return tuple(choices[name] for name in names)


def _why_not_made(output: str, fields: Mapping[str, Field], specs: Mapping[str, Spec]) -> str | None:
    """Return a message if one of a field's options is all that keeps it from giving `output`."""
    for kind in ("lengths", "mask", *_OF_ROWS):
        name = output.removesuffix(f"_{kind}")
        if name == output or (spec := specs.get(name)) is None:
            continue
        if isinstance(renamed := getattr(fields[name], kind, None), str):
            return f"outputs has {output!r}, but field {name!r} has {kind}={renamed!r}. List {renamed!r} instead."
        if not spec.axes:
            return f"outputs has {output!r}, but field {name!r} is no sequence. Pass Field(axis=...) if it should be."
        in_the_way = {
            "two ragged axes": len(spec.axes) == 2,
            "layout='packed'": spec.packed,
            "pad_side='left'": fields[name].pad_side == "left",
            "pad_side='left', from the field that it goes with": spec.pad_side == "left",
            "batch_first=False": not spec.batch_first,
            f"rate={spec.rate}": spec.rate != 1,
        }
        option = next(option for option, found in in_the_way.items() if found)
        return f"outputs has {output!r}, which field {name!r} cannot give, as it has {option}. Drop one of the two."
    return None


def _additions(name: str, field: Field, spec: Spec, geometry: Geometry) -> Iterator[tuple[Output, bool]]:
    """Yield each output that a field can add to a batch, and whether it is added unasked."""

    def output(kind: Any, target: Target = spec.target, option: bool | str | None = None) -> Output:
        own = option if isinstance(option, str) else f"{name}_{kind}"
        return Output(own, kind, name, target, description_geometry(kind, own, geometry))

    if not spec.axes:
        return
    lengths = field.lengths
    if lengths is None:
        lengths = leader_of(field) is None or field.lengths_device is not None
    yield output("lengths", spec.lengths_target, lengths), bool(lengths)
    if spec.packed:
        yield output("cu_seqlens"), True
        yield output("max_length", HELD), True
        yield output("positions"), False
    elif len(spec.axes) == 1:
        yield output("mask", option=field.mask), bool(field.mask)
        if spec.batch_first and spec.pad_side == "right" and spec.rate == 1:
            unasked = spec.in_rows and spec.aligned_with is None
            yield from ((output(kind), unasked) for kind in ("positions", "segments", "cu_seqlens"))
            yield output("max_length", HELD), unasked


def geometry_of(name: str, field: Field, specs: Mapping[str, Spec]) -> Geometry:
    """Return the geometry of a field's values."""
    spec = specs[name]
    if len(spec.axes) != 1:
        return PLAIN
    leader = spec.aligned_with or name
    number = float if spec.dtype.is_floating_point else int
    padded_as = specs[leader] if spec.rate == 1 else spec
    return Geometry(
        batch_axis=None if spec.in_rows else spec.batch_axis,
        time_axis=spec.axes[0] + (not spec.packed) if spec.batch_first else 0,
        left=spec.pad_side == "left" and not spec.packed,
        field=name,
        name=name,
        leader=leader,
        rate=spec.rate,
        in_rows=spec.in_rows,
        step_shape=tuple(size for size in spec.shape if size != RAGGED),
        pad_value=None if spec.dtype.is_complex else repr(number((field.pad_value or 0).real)),
        pad_to=padded_as.pad_to,
        pad_to_multiple=padded_as.pad_to_multiple,
    )


def description_geometry(kind: str, name: str, of: Geometry) -> Geometry:
    """Return the geometry of the lengths, mask and so on of a field whose own geometry is `of`."""
    if of.field is None:
        return PLAIN
    bounds_samples = kind == "cu_seqlens" and of.batch_axis is None and not of.in_rows
    by_sample = kind == "lengths" or bounds_samples or (kind != "cu_seqlens" and of.batch_axis is not None)
    return Geometry(
        0 if by_sample else None, None, False, of.field, int(bounds_samples), kind, name, of.leader, of.rate
    )


def _check_unique(names: Sequence[Any]) -> None:
    for name, count in collections.Counter(names).items():
        if count > 1:
            raise DataError(
                f"a batch would hold two things named {name!r}. Rename what a field adds, as in "
                "Field(lengths='other_name'), or turn it off with lengths=False or mask=False."
            )
