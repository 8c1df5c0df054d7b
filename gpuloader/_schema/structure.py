"""The containers of a sample. They are found in the first sample, and used to take apart and rebuild all others."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, cast

import numpy as np
import torch

from gpuloader._errors import BadSample, DataError
from gpuloader._schema import leaves

BARE_NAME = "data"
MAX_DEPTH = leaves.MAX_DEPTH
NONE_ADVICE = "If it failed to load, mend it or leave the sample out."

_KEY_LISTINGS: tuple[Callable[[Any], Iterable[Any]], ...] = (
    # The class's method, since a key named "keys" may hide it. The stock one only iterates, and more slowly.
    lambda mapping: mapping if type(mapping).keys is Mapping.keys else type(mapping).keys(mapping),
    iter,
    lambda mapping: (key for key, _ in type(mapping).items(mapping)),
    lambda mapping: (item[0] if isinstance(item, tuple) else item for item in mapping),
)
"""Ways to list a mapping's keys. Iterating may give keys, values or pairs, and the other methods may be missing."""


class UnreadableMapping(leaves.BadValue):
    """No listing of a mapping's keys gives keys that it can look up."""


@dataclasses.dataclass(frozen=True)
class Node:
    """A container or a leaf in a sample. Two structures are equal if their batches are, whatever the classes."""

    name: str
    """The keys that lead here, joined with dots. It is empty for the outermost container."""
    kind: Literal["leaf", "mapping", "tuple"] = "leaf"
    keys: tuple[Any, ...] = ()
    """What a batch calls each child."""
    children: tuple["Node", ...] = ()
    container: Any = dataclasses.field(default=None, compare=False)

    @functools.cached_property
    def fields(self) -> Collection[str]:
        """The names of the leaves, for looking one up in constant time."""
        return dict.fromkeys(self.leaf_names())

    def nodes(self) -> Iterator["Node"]:
        """Yield this node and every node inside it, each container before its children."""
        yield self
        for child in self.children:
            yield from child.nodes()

    def leaf_names(self) -> Iterator[str]:
        return (node.name for node in self.nodes() if node.kind == "leaf")

    def flatten(self, value: Any, index: int, into: list[Any]) -> list[Any]:
        """Append the leaves of sample `index`, whose containers must match."""
        if self.kind == "leaf":
            into.append(value)
            return into
        for child, item in zip(self.children, self._open(value, index), strict=True):
            if child.kind == "leaf":
                into.append(item)
            else:
                child.flatten(item, index, into)
        return into

    def transposed(self, samples: Sequence[Any]) -> Iterable[Sequence[Any]]:
        """Return, for each leaf, its value in every sample."""
        flat = self.kind != "leaf" and all(child.kind == "leaf" for child in self.children)
        usual, keys = (dict, self.keys) if self.kind == "mapping" else (tuple, range(len(self.keys)))
        if flat and set(map(type, samples)) == {usual} and set(map(len, samples)) == {len(keys)}:
            with contextlib.suppress(KeyError):  # The long way round gives the error.
                return [list(map(operator.itemgetter(key), samples)) for key in keys]
        return zip(*(self.flatten(sample, index, []) for index, sample in enumerate(samples)), strict=True)

    def fits(self, sample: Any) -> bool:
        try:
            self.flatten(sample, 0, [])
        except BadSample:
            return False
        return True

    def rebuild_all(self, columns: Mapping[str, Sequence[Any]], count: int) -> list[Any]:
        """Return `count` samples in the source's own containers. `columns` has each leaf's value in every sample."""
        if self.kind == "leaf":
            return list(columns[self.name])
        children, container = [child.rebuild_all(columns, count) for child in self.children], self.container
        rows: Iterable[Any] = zip(*children, strict=True) if children else [()] * count
        if self.kind == "tuple":
            return list(itertools.starmap(container, rows) if hasattr(container, "_fields") else map(container, rows))
        items = map(zip, itertools.repeat(self.keys), rows)
        return list(map(self._dataclass if dataclasses.is_dataclass(container) else container, items))

    def _dataclass(self, items: Iterable[tuple[str, Any]]) -> Any:
        sample = object.__new__(self.container)
        for key, item in items:  # Its __post_init__ has already had its turn.
            object.__setattr__(sample, key, item)
        return sample

    def _open(self, value: Any, index: int) -> Sequence[Any]:
        if self.kind == "tuple":
            if not isinstance(value, tuple | list):
                raise self._changed(index, "a tuple or list", leaves.describe(value))
            if len(value) != len(self.keys):
                raise self._changed(
                    index,
                    f"{len(self.keys)} items",
                    f"{len(value)}",
                    " A sequence of varying length must be one array, or a list of numbers or of strings.",
                )
            return value
        try:
            mapping = value if type(value) is dict else as_mapping(value)
        except UnreadableMapping as error:
            raise BadSample(self.name, index, str(error)) from error
        if mapping is None:
            raise self._changed(index, "a mapping", leaves.describe(value))
        items = [mapping[key] for key in self.keys if key in mapping]
        if not len(items) == len(mapping) == len(self.keys):
            raise self._other_keys(mapping, index)
        return items

    def _changed(self, index: int, expected: str, found: str, hint: str = "") -> BadSample:
        problem = f"expected {expected} as in the first sample, found {found}. Give all samples one structure."
        return BadSample(self.name, index, problem + hint)

    def _other_keys(self, mapping: Mapping[Any, Any], index: int) -> BadSample:
        for key, child in zip(self.keys, self.children, strict=True):
            if key not in mapping:
                problem = f"the key is missing; found only {list(mapping)}."
                return BadSample(child.name, index, f"{problem} Give every sample the same keys.")
        extra = next(key for key in mapping if key not in self.keys)
        problem = f"the first sample has no such key, only {list(self.keys)}. Give every sample the same keys."
        return BadSample(join(self.name, extra), index, problem)


def infer(sample: Any, names: Sequence[str] | None = None) -> Node:
    """Return the structure of `sample`. `names` names the positions of a tuple."""
    if names is not None:
        check_names(sample, names)
        root = _tuple("", sample, tuple(names), 0)
    elif isinstance(sample, list) and not _is_array(sample):
        root = _tuple("", sample, None, 0)
    else:
        root = _node("", sample, 0)
    for name, count in collections.Counter(root.leaf_names()).items():
        if count > 1:
            raise DataError(f"two fields are both named {name!r}; rename one of them")
    return root


def _node(name: str, value: Any, depth: int) -> Node:
    if depth > MAX_DEPTH:
        raise DataError(f"field {name!r} is nested more than {MAX_DEPTH} deep; flatten the sample")
    try:
        mapping = as_mapping(value)
    except UnreadableMapping as error:
        raise DataError(f"{f'field {name!r}, ' if name else ''}sample 0: {error}") from error.__cause__
    if mapping is not None:
        children = tuple(_node(join(name, key), item, depth + 1) for key, item in mapping.items())
        # Of the mappings only OrderedDict can be rebuilt. Others, even dataclasses, keep values in their own ways.
        kept = not isinstance(value, Mapping) or type(value) is collections.OrderedDict
        return Node(name, "mapping", tuple(mapping), children, type(value) if kept else dict)
    try:
        is_container = isinstance(value, tuple) or (isinstance(value, list) and holds_arrays(value))
    except leaves.BadValue as bad:
        raise DataError(f"field {name or BARE_NAME!r}, sample 0: {bad}") from None
    return _tuple(name, value, None, depth) if is_container else Node(name if depth else BARE_NAME)


def _tuple(name: str, value: Sequence[Any], keys: tuple[str, ...] | None, depth: int) -> Node:
    named = hasattr(value, "_fields")
    keys = keys or getattr(value, "_fields", None) or tuple(map(str, range(len(value))))
    children = tuple(_node(join(name, key), item, depth + 1) for key, item in zip(keys, value, strict=True))
    container = type(value) if named else list if isinstance(value, list) else tuple
    return Node(name, "tuple", keys, children, container)


def as_mapping(value: Any) -> Mapping[Any, Any] | None:
    """Return the items of a mapping or a dataclass as a plain dict, or None for any other value."""
    if type(value) in (dict, collections.OrderedDict):
        return cast("Mapping[Any, Any]", value)
    if isinstance(value, Mapping):
        return _as_dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _as_dict(mapping: Mapping[Any, Any]) -> dict[Any, Any]:
    """Copy a mapping by its keys and `[]` alone, as torch's collate does. It may lack `in` and `len`."""
    cause = None
    for keys_of in _KEY_LISTINGS:
        try:
            return {key: mapping[key] for key in keys_of(mapping)}
        except (LookupError, TypeError, AttributeError, NotImplementedError) as error:
            cause = cause or error
    raise UnreadableMapping(
        f"found a {type(mapping).__name__} that cannot look up the keys that it lists ({repr(cause)[:100]}). "
        "Give it a keys() method that lists them, or make it a dict."
    ) from cause


def holds_arrays(value: Any, depth: int = 0) -> bool:
    """Tell whether there are arrays in `value`. Only then is a list a container; others ride along whole."""
    if depth > MAX_DEPTH:
        raise leaves.BadValue(leaves.TOO_DEEP)
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.ndim > 0
    mapping = as_mapping(value)
    items = mapping.values() if mapping is not None else value if isinstance(value, list | tuple) else ()
    return any(holds_arrays(item, depth + 1) for item in items)


def _is_array(sample: list[Any]) -> bool:
    if any(isinstance(item, torch.Tensor) for item in sample):
        return False
    try:
        return leaves.as_array(sample) is not None
    except leaves.BadValue:  # `[[1, 2, 3], [4]]` is a pair of arrays. A flat list is one array, if a bad one.
        return not any(isinstance(item, list | tuple) for item in sample)


def check_names(sample: Any, names: Sequence[str]) -> None:
    if isinstance(names, str) or not all(isinstance(name, str) and name for name in names):
        raise DataError(f"names must be a sequence of strings, such as ('mel', 'label'); found {names!r}")
    if sample is None:
        raise DataError(f"sample 0: found None, but names is for tuple samples. {NONE_ADVICE}")
    if not isinstance(sample, Sequence) or isinstance(sample, str):
        raise DataError(f"names is for tuple samples, but sample 0 is {leaves.describe(sample)}; leave it out")
    if len(names) != len(sample):
        raise DataError(f"names has {len(names)} entries, but sample 0 has {len(sample)} items; name each one")


def join(prefix: str, key: Any) -> str:
    return f"{prefix}.{key}" if prefix else str(key)
