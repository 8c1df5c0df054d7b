"""One maker for each kind of output: it allocates the value, and describes the gather that will write it."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from gpuloader._collate.recycling import Recycler
from gpuloader._collate.rulers import Ruler, TwoAxisRuler
from gpuloader._kernels.description import Form, Gather, Windows
from gpuloader._store.spec import Spec
from gpuloader._store.store import Store
from gpuloader._types import Ints

_MASK = Form(torch.bool, None, b"\0")
_INT64 = Form(torch.int64, None, bytes(8))


@dataclasses.dataclass(slots=True)
class Draft:
    """A batch in the making."""

    indices: Ints
    whole: Windows
    """The windows of every field that is not a sequence."""
    windows: dict[str, Windows]
    gathers: dict[torch.device, list[Gather]]


Maker: TypeAlias = Callable[[Draft], Any]


def array(name: str, spec: Spec, stores: Sequence[Store], ruler: Ruler | None, device: torch.device) -> Maker:
    axes, shape = spec.axes, spec.shape
    before, after = (shape[: axes[0]], shape[axes[-1] + 1 :]) if axes else ((), shape)
    between = shape[axes[0] + 1 : axes[-1]] if axes else ()
    planes, inner = math.prod(before), math.prod(after)
    form = Form(spec.dtype, spec.storage_dtype, spec.pad_value, planes, inner, planes * math.prod(between))
    dtype, batch_first = spec.dtype, spec.batch_first
    recycler = Recycler(dtype) if device.type == "cpu" else None

    def make(draft: Draft) -> torch.Tensor:
        count = len(draft.indices)
        windows = draft.windows[name] if axes else draft.whole
        width = windows.width
        strides = (planes * windows.height * width, width, 1)
        if not axes:
            size = (count, *after)
        elif isinstance(ruler, TwoAxisRuler):
            size = (count, *before, ruler.padded_sizes(draft.indices)[0], *between, width, *after)
        elif batch_first:
            size = (count, *before, width, *after)
        else:
            size, strides = (width, count, *before, *after), (planes, 1, count * planes)
        out = recycler.empty(size) if recycler else torch.empty(size, dtype=dtype, device=device)
        if 0 not in size:
            sources = tuple([store.column(name).values for store in stores])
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
    def on_host(draft: Draft) -> torch.Tensor:
        return torch.from_numpy(ruler.lengths(draft.windows[name], draft.indices))

    def on_device(draft: Draft) -> torch.Tensor:
        values = ruler.lengths(draft.windows[name], draft.indices)
        out = torch.empty(values.shape, dtype=torch.int64, device=device)
        if values.size:
            draft.gathers[device].append(Gather(_INT64, (), Windows(values.reshape(-1)), out, (1, 1, 1)))
        return out

    return on_host if device.type == "cpu" else on_device


def objects(name: str, stores: Sequence[Store]) -> Maker:
    def make(draft: Draft) -> list[Any]:
        local, part = draft.whole.start, draft.whole.part
        if part is None:
            return stores[0].riders(name).take(local).tolist()  # type: ignore[no-any-return]
        return [stores[p].riders(name)[i] for p, i in zip(part.tolist(), local.tolist(), strict=True)]

    return make


def sample_index(draft: Draft) -> torch.Tensor:
    return torch.from_numpy(draft.indices.copy())
