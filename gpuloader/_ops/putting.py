"""Putting a `Seq` back in a batch. Its lengths, mask and so on are made again, by the gather's own code."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from gpuloader import _runtime
from gpuloader._gather.program import GatherProgram
from gpuloader._gather.request import Request
from gpuloader._gather.shaping import Shapes, Shaping
from gpuloader._kernels.executors import executor_for
from gpuloader._ops.contents import Contents
from gpuloader._ops.padding import real_steps
from gpuloader._ops.seq import Seq
from gpuloader._schema.outputs import Branch, Output, description_geometry
from gpuloader._schema.schema import Schema
from gpuloader._schema.spec import HELD, RAGGED, Spec, Target
from gpuloader._schema.structure import Node
from gpuloader._storage.column import Column

_NO_VALUES = torch.empty(0, dtype=torch.float32, device="cpu")


def put(contents: Contents, name: str, seq: Seq, descriptions: Sequence[tuple[str, str]]) -> None:
    """Set a field, and make each of `descriptions`, given by name and kind, again in its dtype and on its device."""
    contents.set(name, seq.values, seq.geometry if seq.geometry.field is not None else None)
    old = {
        key: torch.as_tensor(contents.values[key], device=getattr(contents.values[key], "device", "cpu"))
        for key, kind in descriptions
        if kind != "max_length" and key in contents.values
    }
    devices = {key: old[key].device if key in old else seq.values.device for key, _ in descriptions}
    wanted = {(kind, devices[key]) for key, kind in descriptions if kind not in ("lengths", "max_length")}
    gathered = _gathered(seq, tuple(sorted(wanted, key=str))) if wanted else {}
    for key, kind in descriptions:
        value: Any
        if kind == "max_length":
            value = int(seq.host_lengths.max(initial=0) if seq.geometry.is_packed else _longest_piece(seq))
        elif kind == "lengths":
            value = _runtime.send(seq.host_lengths.copy(), old[key].device if key in old else _runtime.CPU)
        elif seq.starts is not None:  # Only a mask describes such a field, and the gather cannot place it.
            starts, steps = np.asarray(seq.starts), torch.empty(0, seq.width, device=devices[key])
            value = real_steps(starts + seq.host_lengths, steps) & ~real_steps(starts, steps)
        else:
            value = gathered[kind, devices[key]]
            value = value.clone() if any(value is each for each in contents.values.values()) else value
        if key in old and value.dtype != old[key].dtype:
            value = value.to(old[key].dtype)
        geometry = description_geometry(kind, key, seq.geometry) if seq.geometry.field is not None else None
        contents.set(key, value, geometry)


def _longest_piece(seq: Seq) -> int:
    """Return the longest run of steps or of padding, since a padded field's `cu_seqlens` counts both as sequences."""
    return int(np.maximum(seq.host_lengths, seq.width - seq.host_lengths).max(initial=0))


def _gathered(seq: Seq, wanted: tuple[tuple[str, torch.device], ...]) -> Mapping[Any, torch.Tensor]:
    """Return the `wanted` descriptions, by kind and device, from a gather of samples with lengths but no values."""
    lengths, is_packed = seq.host_lengths, seq.geometry.is_packed
    program = _program(is_packed, seq.geometry.left, wanted, tuple(executor_for(device) for _, device in wanted))
    column = Column(_NO_VALUES, torch.float32, (RAGGED,), np.append(0, lengths.cumsum()))
    shaping = Shaping(shapes=None if is_packed else Shapes("x", {"x": np.array([[seq.width]])}))
    bound = program.bind([{"x": column}], [len(lengths)])
    return dict(zip(wanted, program.run(bound, np.arange(len(lengths)), Request(shaping))[0], strict=True))


@functools.lru_cache(maxsize=64)
def _program(
    is_packed: bool, left: bool, wanted: tuple[tuple[Any, torch.device], ...], executors: Any
) -> GatherProgram:
    """Return the gather program for `_gathered`. `executors` are in the cache's key, since `doctor` swaps them."""
    side = "left" if left else "right"
    spec = Spec(torch.float32, torch.float32, (RAGGED,), HELD, HELD, bytes(4), 1, None, side, True, None, 1, is_packed)
    outputs = tuple(Output(str(at), kind, "x", Target(device)) for at, (kind, device) in enumerate(wanted))
    tree = Branch("tuple", tuple(each.name for each in outputs), outputs)
    schema = Schema(Node("x"), {"x": spec}, tree, {}, None, None)
    return GatherProgram(schema, {device: device for _, device in wanted})
