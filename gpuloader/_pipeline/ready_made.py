"""Delivering batches that the user's code has collated: each field goes to its device, and held fields stay."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from gpuloader import _runtime
from gpuloader._batch import PLAIN, Batch, Geometry, TupleBatch, tensors_in, visit
from gpuloader._errors import DataError, unknown_name
from gpuloader._field import given
from gpuloader._gather.program import BatchInfo
from gpuloader._gather.request import Request
from gpuloader._schema import declared, spec, structure
from gpuloader._schema.outputs import (
    Branch,
    Output,
    Outputs,
    Tree,
    assembler,
    borrowed_class,
    check_names,
    walk,
    with_leaves,
)
from gpuloader._schema.spec import HELD, Target


@dataclasses.dataclass
class FlatBatch:
    """A batch taken apart: a value for each output of `tree`."""

    tree: Tree
    values: list[Any]

    @property
    def on_host(self) -> bool:
        """Whether the batch is all plain tensors on the host, which a side stream can take."""
        plain = all(tensor.is_cpu and _runtime.is_dense(tensor) for tensor in tensors_in(self.values))
        return plain and not any(map(_moves_itself, self.values))

    def pin_memory(self) -> "FlatBatch":
        """Return a pinned copy. torch calls this method, on its pinning thread if there are workers."""
        outputs = zip(walk(self.tree), self.values, strict=True)
        return FlatBatch(self.tree, [value if output.target.held else _pinned(value) for output, value in outputs])


class ReadyMadeCollator:
    """Runs the user's `collate_fn`, and moves the batch that the function returns."""

    def __init__(
        self,
        collate_fn: Callable[[Any], Any],
        fields: declared.Fields,
        names: Sequence[str] | None,
        outputs: Outputs | None,
        device: torch.device | None,
        inherited: Mapping[str, Target],
    ) -> None:
        """`inherited` is where a resident dataset's own options send the fields of these names."""
        for key, field in fields.items():
            if unusable := [option for option in given(field) if option != "device"]:
                raise DataError(
                    f"field {key!r} has {', '.join(unusable)}, but with a collate_fn or batch_size=None the batch is "
                    "ready-made, and only device applies. Drop those options, or let gpuloader collate."
                )
        self.fields, self.device, self._inherited = fields, device, inherited
        self._collate_fn, self._names, self._outputs = collate_fn, names, outputs

    def prepare(self, samples: Any) -> FlatBatch:
        batch = self._collate_fn(samples)
        if batch is None:  # A common way to skip a batch.
            return FlatBatch(_leaf(True, PLAIN), [None])
        if self._names is not None:
            structure.check_names(batch, self._names)
        values: dict[str, Any] = {}
        tree = _take_apart("", batch, values, self._names)
        origins = {name: next((tensor.device for tensor in tensors_in(value)), None) for name, value in values.items()}
        targets = spec.default_targets(origins, self.device)
        targets.update(self._inherited)
        targets.update({output.name: HELD for output in walk(tree) if output.target.held})
        for key, field in self.fields.items():
            for name in _names_under(key, tree, values):
                if field.device is not None:
                    _runtime.existing_device(field.device, f"field {name!r}")
                targets[name] = spec.target_of(field.device, targets[name])
                if field.device is not None and isinstance(values[name], np.ndarray) and not targets[name].held:
                    values[name] = torch.from_numpy(values[name].copy())
        tree = tree if self._outputs is None else _selected(tree, self._outputs)
        tree = with_leaves(tree, lambda output: dataclasses.replace(output, target=targets[output.name]))
        return FlatBatch(tree, [values[output.name] for output in walk(tree)])

    def finish(self, flat: FlatBatch, request: Request) -> tuple[Any, BatchInfo | None]:
        values = flat.values
        if torch.utils.data.get_worker_info() is None:  # Else whoever runs the workers moves the batch later.
            outputs = list(walk(flat.tree))
            devices = {device: _runtime.concrete(device) for device in {output.target.device for output in outputs}}
            values = [_moved(value, devices[each.target.device]) for each, value in zip(outputs, values, strict=True)]
        return _assembler(flat.tree)(values), None


def _take_apart(
    name: str,
    value: Any,
    values: dict[str, Any],
    names: Sequence[str] | None = None,
    known: Output | None = None,
) -> Tree:
    """Return the tree of `value`, and put its leaves in `values`. A list below the top is one leaf."""
    traits = value._traits if isinstance(value, Batch | TupleBatch) else None
    mapping = None if _moves_itself(value) else structure.as_mapping(value)
    is_tuple = isinstance(value, tuple | TupleBatch) or (isinstance(value, list) and not name)
    if mapping is not None:
        items = dict(mapping.items())
    elif is_tuple and not isinstance(value, PackedSequence | torch.Size):
        keys = names or (value.keys() if traits else getattr(value, "_fields", None)) or map(str, range(len(value)))
        items = dict(zip(keys, value, strict=True))
    else:
        name = name or structure.BARE_NAME
        if name in values:
            raise DataError(f"two fields of the batch are both named {name!r}; rename one of them")
        values[name] = value
        return dataclasses.replace(known or _leaf(False, PLAIN), name=name)
    children = tuple(
        _take_apart(
            structure.join(name, key),
            item,
            values,
            None,
            traits and _leaf(key in traits.held, traits.geometry(key)),
        )
        for key, item in items.items()
    )
    namedtuple = traits.namedtuple if traits else borrowed_class(value, "collate_fn")
    return Branch("tuple" if mapping is None else "mapping", tuple(items), children, namedtuple)


def _leaf(held: bool, geometry: Geometry) -> Output:
    return Output("", "array", "", HELD if held else Target(None), geometry)


def _names_under(key: Any, tree: Tree, values: Mapping[str, Any]) -> list[str]:
    """Return the leaf that `key` names, or the leaves of the container that it names."""
    found = declared.names_under(declared.name_of(key, tree), values)
    if not found:
        raise DataError(unknown_name("field", key, values))
    return found


def _selected(tree: Tree, outputs: Outputs) -> Tree:
    choices: dict[str, Tree] = {output.name: output for output in walk(tree)}
    if isinstance(tree, Branch):
        choices.update(zip(map(str, tree.keys), tree.children, strict=True))
    pairs = outputs.items() if isinstance(outputs, Mapping) else ((declared.name_of(key, tree), key) for key in outputs)
    keys, names = zip(*((new, declared.name_of(key, tree)) for new, key in pairs), strict=True)
    for name in names:
        if name not in choices:
            raise DataError(unknown_name("output", name, choices))
    return Branch(tree.kind if isinstance(tree, Branch) else "tuple", keys, tuple(choices[name] for name in names))


def _moves_itself(value: Any) -> bool:
    """Tell whether `value` is an object of the user's with a `.to` of its own, such as a graph, or a list of those."""
    if isinstance(value, list):
        return bool(value) and all(map(_moves_itself, value))
    ours = (torch.Tensor, Mapping, TupleBatch, PackedSequence)
    return callable(getattr(value, "to", None)) and not isinstance(value, ours)


def _moved(value: Any, device: torch.device) -> Any:
    if _moves_itself(value):
        return [_moved(each, device) for each in value] if isinstance(value, list) else value.to(device)
    return visit(lambda name, tensor, held: tensor if held else _runtime.move(tensor, device), None, value, False)


def _pinned(value: Any) -> Any:
    def pin(name: Any, tensor: torch.Tensor, held: bool) -> torch.Tensor:
        if held or not (tensor.is_cpu and _runtime.is_dense(tensor)):
            return tensor
        # A buffer that the user pinned may be filled again while our copy from it is still queued.
        return _runtime.pinned(tensor.clone() if tensor.is_pinned() else tensor)

    if callable(getattr(value, "pin_memory", None)) and not isinstance(value, torch.Tensor | PackedSequence):
        return value.pin_memory()
    return visit(pin, None, value, False)


@functools.lru_cache(maxsize=64)
def _assembler(tree: Tree) -> Callable[[Sequence[Any]], Any]:
    """Return the function that builds a batch from its values. It is cached, since each batch brings a new tree."""
    check_names(tree)
    return assembler(tree, list(walk(tree)))
