"""One maker for each kind of output: it allocates the value, and describes the gather that will write it."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from gpuloader._collate.recycling import WORTH_RECYCLING, Recycler
from gpuloader._collate.rulers import Ruler
from gpuloader._errors import DataError
from gpuloader._kernels.description import Form, Gather, Windows
from gpuloader._runtime import CPU
from gpuloader._store.outputs import Group
from gpuloader._store.spec import Spec
from gpuloader._store.store import Store
from gpuloader._types import Ints

_MASK = Form(torch.bool, None, b"\0")
_INT32 = Form(torch.int32, None, bytes(4))
_INT64 = Form(torch.int64, None, bytes(8))


@dataclasses.dataclass(slots=True)
class Draft:
    """A batch in the making."""

    indices: Ints
    sample_indices: Ints | None
    """What to report for each of the store's samples, if not its own number."""
    whole: Windows
    """The windows of every field that is not a sequence."""
    windows: dict[str, Windows]
    gathers: dict[torch.device, list[Gather]]


Maker: TypeAlias = Callable[[Draft], Any]


def group(node: Group, children: Sequence[Maker]) -> Maker:
    cls = node.batch_class
    if node.kind == "tuple":
        return lambda draft: cls([make(draft) for make in children])
    named = list(zip(node.keys, children, strict=True))
    return lambda draft: cls({key: make(draft) for key, make in named})


def array(name: str, spec: Spec, stores: Sequence[Store], device: torch.device, recycler: Recycler | None) -> Maker:
    axes, shape, dtype = spec.axes, spec.shape, spec.dtype
    before, after = (shape[: axes[0]], shape[axes[-1] + 1 :]) if axes else ((), shape)
    between = shape[axes[0] + 1 : axes[-1]] if axes else ()
    planes, inner = math.prod(before), math.prod(after)
    form = Form(dtype, spec.storage_dtype, spec.pad_value, planes, inner, planes * math.prod(between))
    usual = len(axes) == 1 and spec.batch_first and not spec.packed
    large = WORTH_RECYCLING // dtype.itemsize
    only = stores[0] if len(stores) == 1 else None
    scattered = getattr(stores[0].column(name), "samples", ())
    like = torch.empty(0, dtype=dtype, device=device)  # Its new_empty costs less than torch.empty with options.

    def make(draft: Draft) -> torch.Tensor:
        windows = draft.windows[name] if axes else draft.whole
        count, width = len(draft.indices), windows.width
        if usual:
            size, strides = (count,) + before + (width,) + after, (planes * width, width, 1)  # noqa: RUF005
        elif not axes:
            size, strides = (count, *after), (1, 1, 1)
        elif len(axes) == 2:
            size = (count, *before, windows.height // (math.prod(between) or 1), *between, width, *after)
            strides = (planes * windows.height * width, width, 1)
        elif spec.packed:
            windows, total = windows.packed()
            size, strides = (*before, total, *after), (0, total, 1)
        else:
            size, strides = (width, count, *before, *after), (planes, 1, count * planes)
        elements = math.prod(size)
        out = recycler.empty(size, dtype) if elements >= large and recycler else like.new_empty(*size)
        if elements:
            sources = (only.values(name),) if only else tuple(each.values(name) for each in stores)
            if scattered:  # Each sample is a source of its own.
                sources = scattered
                windows = dataclasses.replace(windows, start=np.zeros(count, np.int64), part=draft.indices)
            draft.gathers[device].append(Gather(form, sources, windows, out, strides))
        return out

    return make


def mask(name: str, device: torch.device) -> Maker:
    def make(draft: Draft) -> torch.Tensor:
        count, field = len(draft.indices), draft.windows[name]
        out = torch.empty((count, field.width), dtype=torch.bool, device=device)
        if count and field.width:
            windows = Windows(np.ones(count, np.int64), None, field.width, field.length, None, field.lead)
            draft.gathers[device].append(Gather(_MASK, (), windows, out, (field.width, field.width, 1)))
        return out

    return make


def lengths(name: str, ruler: Ruler, device: torch.device) -> Maker:
    if device == CPU:
        return lambda draft: torch.from_numpy(ruler.lengths(draft.windows[name], draft.indices))
    return lambda draft: _filled(ruler.lengths(draft.windows[name], draft.indices), _INT64, device, draft)


def cu_seqlens(name: str, device: torch.device) -> Maker:
    def make(draft: Draft) -> torch.Tensor:
        ends = np.zeros(len(draft.indices) + 1, np.int64)
        np.cumsum(_length(draft, name), out=ends[1:])
        if ends[-1] >= 2**31:
            raise DataError(f"field {name!r} packs to {ends[-1]} steps, too many for int32; use smaller batches")
        return torch.from_numpy(ends.astype(np.int32)) if device == CPU else _filled(ends, _INT32, device, draft)

    return make


def max_length(name: str) -> Maker:
    return lambda draft: int(_length(draft, name).max(initial=0))


def _length(draft: Draft, name: str) -> Ints:
    length = draft.windows[name].length
    assert length is not None
    return length


def _filled(values: Ints, form: Form, device: torch.device, draft: Draft) -> torch.Tensor:
    """`values` on a device. They travel with the batch's other sizes, and so cost no copy of their own."""
    out = torch.empty(values.shape, dtype=form.dtype, device=device)
    if values.size:
        draft.gathers[device].append(Gather(form, (), Windows(values.reshape(-1)), out, (1, 1, 1)))
    return out


def objects(name: str, stores: Sequence[Store]) -> Maker:
    def make(draft: Draft) -> list[Any]:
        local, part = draft.whole.start, draft.whole.part
        if part is None:
            return stores[0].riders(name).take(local).tolist()  # type: ignore[no-any-return]
        return [stores[p].riders(name)[i] for p, i in zip(part.tolist(), local.tolist(), strict=True)]

    return make


def sample_index(draft: Draft) -> torch.Tensor:
    known = draft.sample_indices
    return torch.from_numpy(draft.indices.copy() if known is None else known.take(draft.indices))
