"""What a batch holds, in which containers and under which names."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, TypeAlias

from gpuloader._errors import DataError, unknown_name
from gpuloader._field import Field
from gpuloader._store.declared import name_of
from gpuloader._store.spec import HELD, Spec, Target
from gpuloader._store.structure import Node


@dataclasses.dataclass(frozen=True)
class Output:
    """One value of a batch."""

    name: str
    kind: Literal["array", "objects", "lengths", "mask", "index"]
    field: str = ""
    target: Target = HELD
    time_major: bool = False


@dataclasses.dataclass(frozen=True)
class Group:
    """A `Batch` or a `TupleBatch`."""

    kind: Literal["mapping", "tuple"]
    keys: tuple[Any, ...]
    children: tuple["Output | Group", ...]


Tree: TypeAlias = Output | Group

_SAMPLE_INDEX = Output("sample_index", "index")


def walk(tree: Tree) -> Iterator[Output]:
    if isinstance(tree, Output):
        yield tree
    else:
        for child in tree.children:
            yield from walk(child)


def arrange(
    structure: Node, fields: Mapping[str, Field], specs: Mapping[str, Spec], outputs: Sequence[Any] | None
) -> Tree:
    """The batch's tree: the samples' own with additions, or the flat one that `outputs` asks for."""
    catalogue = _Catalogue(fields, specs)
    if outputs is None:
        tree, _ = catalogue.default(structure)
        _check_unique([output.name for output in walk(tree)])
        return tree
    if isinstance(outputs, str) or not isinstance(outputs, Sequence) or not outputs:
        raise DataError(f"outputs must be a sequence of names, such as ('mel', 'mel_lengths'); found {outputs!r}")
    names = tuple(name_of(key, structure) for key in outputs)
    if len(set(names)) < len(names):
        raise DataError(f"outputs has {max(names, key=names.count)!r} more than once; list it once")
    kind: Literal["mapping", "tuple"] = "mapping" if structure.kind == "mapping" else "tuple"
    return Group(kind, names, catalogue.select(structure, names))


class _Catalogue:
    """Everything that a batch could hold."""

    def __init__(self, fields: Mapping[str, Field], specs: Mapping[str, Spec]) -> None:
        self._fields, self._specs = fields, specs

    def default(self, node: Node) -> tuple[Tree, list[Output]]:
        """The tree of `node`, and the additions that it leaves to the nearest mapping around it."""
        if node.kind == "leaf":
            return self._own(node.name), [output for output, wanted in self._additions(node.name) if wanted]
        trees = [self.default(child) for child in node.children]
        children, added = tuple(tree for tree, _ in trees), [each for _, more in trees for each in more]
        if node.kind == "tuple":
            return Group("tuple", node.keys, children), added
        keys = (*node.keys, *(output.name.removeprefix(f"{node.name}.") for output in added))
        _check_unique(keys)
        return Group("mapping", keys, (*children, *added)), []

    def select(self, structure: Node, names: Sequence[str]) -> tuple[Tree, ...]:
        present = [(node.name, self.default(node)[0]) for node in _nodes(structure) if node.name in names]
        spare: dict[str, Tree] = {_SAMPLE_INDEX.name: _SAMPLE_INDEX}
        for name in self._fields:
            for output, wanted in self._additions(name):
                if wanted:
                    present.append((output.name, output))
                else:
                    spare[output.name] = output
        _check_unique([name for name, _ in present if name in names])
        choices = spare | dict(present)
        for name in names:
            if name not in choices:
                raise DataError(unknown_name("output", name, {**self._fields, **choices}))
        return tuple(choices[name] for name in names)

    def _own(self, name: str) -> Output:
        spec = self._specs.get(name)
        if spec is None:
            return Output(name, "objects", name)
        return Output(name, "array", name, spec.target, not spec.batch_first)

    def _additions(self, name: str) -> Iterator[tuple[Output, bool]]:
        """What a field can add, and whether it does so unasked."""
        field, spec = self._fields[name], self._specs.get(name)
        if spec is None or not spec.axes:
            return
        lengths = field.lengths
        if lengths is None:
            lengths = field.aligned_with is None or field.lengths_device is not None
        yield Output(_added(name, "lengths", lengths), "lengths", name, spec.lengths_target), bool(lengths)
        if len(spec.axes) == 1:
            yield Output(_added(name, "mask", field.mask), "mask", name, spec.target), bool(field.mask)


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
