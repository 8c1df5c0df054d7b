"""What a batch holds, in which containers and under which names."""

import collections
import dataclasses
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeAlias

from torch.utils.data import get_worker_info

from gpuloader._batch import PLAIN, Batch, Layout, Traits, TupleBatch, added_names, batch_class
from gpuloader._errors import DataError, unknown_name
from gpuloader._field import Field
from gpuloader._schema.declared import name_of
from gpuloader._schema.spec import HELD, Spec, Target
from gpuloader._schema.structure import Node


@dataclasses.dataclass(frozen=True)
class Output:
    """One value of a batch."""

    name: str
    kind: Literal["array", "objects", "lengths", "mask", "cu_seqlens", "max_length", "positions", "segments", "index"]
    field: str = ""
    target: Target = HELD
    layout: Layout = PLAIN


@dataclasses.dataclass(frozen=True)
class Group:
    """A `Batch` or a `TupleBatch`."""

    kind: Literal["mapping", "tuple"]
    keys: tuple[Any, ...]
    children: tuple["Output | Group", ...]
    namedtuple: type | None = None
    """The samples' class, if it has methods of the user's own."""

    @property
    def batch_class(self) -> Any:
        """The class of its batches."""
        outputs = {key: each for key, each in zip(self.keys, self.children, strict=True) if isinstance(each, Output)}
        tensors = {key: each for key, each in outputs.items() if each.kind not in ("objects", "max_length")}
        lengths = {each.field: key for key, each in tensors.items() if each.kind == "lengths"}
        layouts = {
            key: each.layout._replace(lengths=lengths[each.field])
            if each.kind == "array" and each.field in lengths and each.layout.lengths is None
            else each.layout
            for key, each in tensors.items()
        }
        traits = Traits(
            self.keys if self.kind == "tuple" else (),
            frozenset(key for key, each in tensors.items() if each.target.held),
            tuple((key, layout) for key, layout in layouts.items() if layout != PLAIN),
            self.namedtuple,
        )
        return batch_class(TupleBatch if self.kind == "tuple" else Batch, traits)


Tree: TypeAlias = Output | Group

Outputs: TypeAlias = Sequence[Any] | Mapping[str, Any]
"""What the user asks for: names or positions, perhaps each under the name that it is to have in the batch."""

VALUES = ("array", "objects")
"""The kinds of output that are a field itself. Batches derive the others."""

_SAMPLE_INDEX = Output("sample_index", "index")
_UNBATCHED = Layout(None)
"""No axis of it counts samples."""


def walk(tree: Tree) -> Iterator[Output]:
    if isinstance(tree, Output):
        yield tree
    else:
        for child in tree.children:
            yield from walk(child)


def with_methods(cls: Any) -> type | None:
    """`cls` if it is a namedtuple to which the user has added, and which can leave this process if it has to."""
    if not (hasattr(cls, "_fields") and issubclass(cls, tuple) and added_names(cls)):
        return None
    importable = getattr(sys.modules.get(cls.__module__), cls.__qualname__, None) is cls
    return cls if importable or get_worker_info() is None else None


def replacement_warning(container: Any, maker: str) -> str | None:
    """What to tell the user, if a container that becomes one of our batches has more to it than its items."""
    cls = type(container)
    if cls.__module__ in ("builtins", "collections", "gpuloader") or hasattr(cls, "_fields"):
        return None
    items = [each.name for each in dataclasses.fields(container)] if dataclasses.is_dataclass(container) else ()
    kept = {*items, *(container.keys() if isinstance(container, Mapping) else ()), *dir(dict), *dir(list), *dir(Batch)}
    lost = sorted(_public_names(container) - kept)
    if not lost:
        return None
    return (
        f"The {maker} gives a {cls.__name__}, which becomes one of gpuloader's batches so that each field stays on its "
        f"device, and loses {', '.join(lost[:3])}{' and more' * (len(lost) > 3)}. Build the {cls.__name__} from the "
        "batch in your training step, or return a plain dict or tuple."
    )


def _public_names(value: Any) -> set[str]:
    return {name for name in dir(value) if not name.startswith("_")}


def assembler(tree: Tree, order: Sequence[Output]) -> Callable[[Sequence[Any]], Any]:
    """A function that makes a batch from its values, which it is given in `order`."""
    if isinstance(tree, Output):
        return operator.itemgetter(order.index(tree))
    keys, wrap = tree.keys, tree.batch_class._around
    if len(keys) > 1 and all(isinstance(child, Output) for child in tree.children):
        pick: Callable[[Sequence[Any]], Iterable[Any]] = operator.itemgetter(*map(order.index, tree.children))
    else:
        children = [assembler(child, order) for child in tree.children]

        def pick(values: Sequence[Any]) -> Iterable[Any]:
            return [child(values) for child in children]

    if tree.kind == "tuple":
        return lambda values: wrap(list(pick(values)))
    return lambda values: wrap(dict(zip(keys, pick(values))))  # noqa: B905


def arrange(structure: Node, fields: Mapping[str, Field], specs: Mapping[str, Spec], outputs: Outputs | None) -> Tree:
    """The batch's tree: the samples' own with additions, or the flat one that `outputs` asks for."""
    if outputs is None:
        tree, _ = _default(structure, fields, specs)
        _check_unique([output.name for output in walk(tree)])
        return tree
    check_outputs(outputs)
    names = by_batch_name(outputs, lambda key: name_of(key, structure))
    chosen = _selected(structure, fields, specs, list(names.values()))
    children = tuple(_renamed(tree, old, new) for tree, (new, old) in zip(chosen, names.items(), strict=True))
    return Group("mapping" if structure.kind == "mapping" else "tuple", tuple(names), children)


def by_batch_name(outputs: Outputs, name_of: Callable[[Any], str]) -> dict[str, str]:
    """For each name in the batch, that of what it holds."""
    if isinstance(outputs, Mapping):
        return {name: name_of(key) for name, key in outputs.items()}
    names = list(map(name_of, outputs))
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


def _renamed(tree: Tree, old: str, new: str) -> Tree:
    if isinstance(tree, Output):
        return dataclasses.replace(tree, name=new + tree.name.removeprefix(old))
    return dataclasses.replace(tree, children=tuple(_renamed(child, old, new) for child in tree.children))


def unordered(tree: Tree) -> Any:
    """A value that is equal for trees which differ only in the order of their mappings' keys."""
    if isinstance(tree, Output):
        return tree.name, tree.kind, tree.field
    children = [(key, unordered(child)) for key, child in zip(tree.keys, tree.children, strict=True)]
    return dict(children) if tree.kind == "mapping" else children


def _default(node: Node, fields: Mapping[str, Field], specs: Mapping[str, Spec]) -> tuple[Tree, list[Output]]:
    """The tree of `node`, and the additions that it leaves to the nearest mapping around it."""
    if node.kind == "leaf":
        name, spec = node.name, specs.get(node.name)
        if spec is None:
            return Output(name, "objects", name), []
        added = [output for output, wanted in _additions(name, fields[name], spec) if wanted]
        return Output(name, "array", name, spec.target, layout_of(spec)), added
    trees = [_default(child, fields, specs) for child in node.children]
    children, added = tuple(tree for tree, _ in trees), [each for _, more in trees for each in more]
    if node.kind == "tuple":
        return Group("tuple", node.keys, children, with_methods(node.container)), added
    keys = (*node.keys, *(output.name.removeprefix(f"{node.name}.") for output in added))
    _check_unique(keys)
    return Group("mapping", keys, (*children, *added)), []


def _selected(
    structure: Node, fields: Mapping[str, Field], specs: Mapping[str, Spec], names: Sequence[str]
) -> tuple[Tree, ...]:
    present = [(node.name, _default(node, fields, specs)[0]) for node in _nodes(structure) if node.name in names]
    spare: dict[str, Tree] = {_SAMPLE_INDEX.name: _SAMPLE_INDEX}
    for name, spec in specs.items():
        for output, wanted in _additions(name, fields[name], spec):
            if wanted:
                present.append((output.name, output))
            else:
                spare[output.name] = output
    _check_unique([name for name, _ in present if name in names])
    choices = spare | dict(present)
    for name in names:
        if name not in choices:
            raise DataError(unknown_name("output", name, {**fields, **choices}))
    return tuple(choices[name] for name in names)


def _additions(name: str, field: Field, spec: Spec) -> Iterator[tuple[Output, bool]]:
    """What a field can add, and whether it does so unasked."""
    if not spec.axes:
        return
    lengths = field.lengths
    if lengths is None:
        lengths = field.aligned_with is None or field.lengths_device is not None
    yield Output(_added(name, "lengths", lengths), "lengths", name, spec.lengths_target), bool(lengths)
    if spec.packed:
        yield Output(f"{name}_cu_seqlens", "cu_seqlens", name, spec.target, Layout(surplus=1)), True
        yield Output(f"{name}_max_length", "max_length", name), True
        yield Output(f"{name}_positions", "positions", name, spec.target, _UNBATCHED), False
    elif len(spec.axes) == 1:
        layout = _UNBATCHED if spec.in_rows else PLAIN
        yield Output(_added(name, "mask", field.mask), "mask", name, spec.target, layout), bool(field.mask)
        if spec.batch_first and spec.pad_side == "right" and spec.rate == 1:
            unasked = spec.in_rows and spec.aligned_with is None
            yield Output(f"{name}_positions", "positions", name, spec.target, layout), unasked
            yield Output(f"{name}_segments", "segments", name, spec.target, layout), unasked
            yield Output(f"{name}_cu_seqlens", "cu_seqlens", name, spec.target, _UNBATCHED), unasked
            yield Output(f"{name}_max_length", "max_length", name), unasked


def layout_of(spec: Spec) -> Layout:
    if len(spec.axes) != 1:
        return PLAIN
    if spec.in_rows:
        return _UNBATCHED
    if spec.packed:
        return Layout(None, spec.axes[0])
    batch_axis, time_axis = (0, 1 + spec.axes[0]) if spec.batch_first else (1, 0)
    left = spec.pad_side == "left"
    # Aligned at a rate, a field may stop short of the right edge, so its length does not tell where it begins.
    return Layout(batch_axis, time_axis, left, lengths=False if left and spec.rate > 1 else None)


def _added(name: str, suffix: str, option: bool | str | None) -> str:
    return option if isinstance(option, str) else f"{name}_{suffix}"


def _nodes(node: Node) -> Iterator[Node]:
    yield node
    for child in node.children:
        yield from _nodes(child)


def _check_unique(names: Sequence[Any]) -> None:
    for name, count in collections.Counter(names).items():
        if count > 1:
            raise DataError(
                f"a batch would hold two things named {name!r}. Rename what a field adds, as in "
                "Field(lengths='other_name'), or turn it off with lengths=False or mask=False."
            )
