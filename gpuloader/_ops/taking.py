"""Taking a `Seq` from a batch that the user's code may have changed.

Lengths are trusted only if the batch holds them now, or if they came with the very same tensor.
"""

import math
from typing import Any

import numpy as np
import torch

from gpuloader._batch import PLAIN, Geometry
from gpuloader._errors import DataError
from gpuloader._kernels.measuring import places_in_rows
from gpuloader._kernels.stages import is_ordinary
from gpuloader._ops.contents import Contents
from gpuloader._ops.context import Context, Steps
from gpuloader._ops.seq import Seq


def take(contents: Contents, name: str, geometry: Geometry, context: Context | None) -> Seq:
    """Return the named field with its real steps. `geometry` is what `geometry_in` returned."""
    values = contents.values[name]
    known = None if context is None else _known(values, geometry, context)
    steps = (
        (known or _in_rows(contents, name, geometry))
        if geometry.in_rows
        else (_told(contents, name, geometry) or known)
    )
    if steps is None:
        kinds = ("lengths", "segments") if geometry.in_rows else ("mask",) if _stops_short(geometry) else ("lengths",)
        wanted = " and ".join(f"'{name}_{kind}'" for kind in kinds)
        raise DataError(
            f"it cannot tell which steps of {name!r} are real, since the batch does not say. Run it as the loader's "
            f"transform, before your own, or add {wanted} to the outputs, and have your transform return that too."
        )
    seq = Seq(values, steps.lengths, geometry, known.sample_rate if known else None, steps.starts)
    is_plain = isinstance(seq.lengths, np.ndarray) or (seq.lengths.is_cpu and is_ordinary(seq.lengths))
    return seq.on_host(name) if is_plain or geometry.in_rows else seq


def geometry_in(contents: Contents, name: str, axis: int | None, *, is_waveform: bool, any_dtype: bool) -> Geometry:
    """Return how to read a field, or refuse one that a transform cannot take. `axis` is the user's time axis."""
    values, geometry = contents.values[name], contents.geometries.get(name, PLAIN)
    shape: Any = getattr(values, "shape", ())
    if axis is not None:
        if geometry.batch_axis != 0:
            raise DataError(
                f"axis= is for a field with the batch axis first, but {name!r} is time-major or packed. "
                "Drop axis, or give the field that your transform makes a name of its own."
            )
        if not -(rank := len(shape) - 1) <= axis < rank:
            raise DataError(f"axis={axis}, but a sample of {name!r} has {rank} axes")
        geometry = geometry._replace(time_axis=1 + axis % rank, step_shape=None)
    elif geometry.time_axis is None:
        time_is_last = len(shape) == 2 or (is_waveform and len(shape) == 3 and shape[1] == 1)
        if not (time_is_last and contents.descriptions(name)):
            raise DataError(
                f"it needs {name!r} to be a sequence with one ragged axis. Give the dataset "
                f"fields={{{name!r}: Field(axis=...)}}, and use no collate_fn. If your own code made the field, "
                f"put '{name}_lengths' beside it, and pass axis= to SpecAugment and Normalize."
            )
        geometry = Geometry(0, len(shape) - 1)
    dtype = getattr(values, "dtype", "a list")
    if not (isinstance(dtype, torch.dtype) and (any_dtype or dtype.is_floating_point)):
        raise DataError(f"it needs {'a tensor' if any_dtype else 'floats'}, but field {name!r} is {dtype}")
    step_shape = _step_shape(shape, geometry, geometry.time_axis or 0)
    if step_shape != geometry.step_shape or len(shape) <= (geometry.time_axis or geometry.batch_axis or 0):
        _refuse_moved_axes(contents, name, geometry)
        geometry = geometry._replace(step_shape=step_shape)
    if is_waveform and math.prod(step_shape) != 1:
        raise DataError(
            f"it needs one channel, but each step of field {name!r} has shape {list(step_shape)}. "
            "Name a waveform, and pick or mix its channels when it is read."
        )
    return geometry


def _step_shape(shape: Any, geometry: Geometry, time_axis: int) -> tuple[int, ...]:
    others = time_axis, 0 if geometry.in_rows else geometry.batch_axis
    return tuple(size for axis, size in enumerate(shape) if axis not in others)


def _refuse_moved_axes(contents: Contents, name: str, geometry: Geometry) -> None:
    """Refuse a field whose time axis the user's code has moved, since the geometry goes with the field's name.

    The caller has found that the steps changed shape. That counts as a move if the old shape fits another time axis.
    """
    shape, time_axis = contents.values[name].shape, geometry.time_axis or 0
    if geometry.step_shape is None and len(shape) > time_axis:
        return

    def sizes(step_shape: Any) -> list[int]:
        return sorted(size for size in step_shape or () if size != 1)

    fitting = [
        axis for axis in range(len(shape)) if sizes(_step_shape(shape, geometry, axis)) == sizes(geometry.step_shape)
    ]
    if len(shape) > max(time_axis, geometry.batch_axis or 0):
        if time_axis in fitting or not set(fitting) - {geometry.batch_axis}:
            return
        lengths = next((contents.values[key] for key, kind in contents.descriptions(name) if kind == "lengths"), None)
        is_exact = not (geometry.few_widths or geometry.pad_to) and geometry.pad_to_multiple == 1
        if is_exact and getattr(lengths, "is_cpu", False) and max(lengths.tolist(), default=0) == shape[time_axis]:  # type: ignore[union-attr]
            return  # As when frames were stacked.
    raise DataError(
        f"your transform moved the time axis of {name!r}, whose shape is now {list(shape)}. "
        "Put the built-in one first, or pass axis= to SpecAugment and Normalize."
    )


def _known(values: Any, geometry: Geometry, context: Context) -> Steps | None:
    """Return the real steps of a tensor that a built-in transform or the gather made, and None for any other."""
    for result, steps in context.results[::-1]:
        if result() is values:
            return steps
    if context.info is None or context.delivered is None:
        return None
    delivered = Contents(context.delivered, context.info.program.schema.geometries)
    own = next((delivered.geometries.get(key) for key, each in delivered.values.items() if each is values), None)
    return context.gathered(own) if own is not None and own.time_axis == geometry.time_axis else None


def _descriptions(contents: Contents, name: str, geometry: Geometry) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a field's own lengths, mask and so on, and those of the fields at its leader's rate, each by kind.

    An aligned field is left out if its padded length has stopped fitting the named field's.
    """
    values, aligned = contents.values, contents.aligned(name)
    width = values[name].shape[geometry.time_axis or 0]
    out_of_step = {
        each.field
        for key, each in aligned.items()
        if each.time_axis is not None
        and (each.batch_axis is None) == (geometry.batch_axis is None)
        and [size * geometry.rate for size in values[key].shape[each.time_axis :][:1]] != [width * each.rate]
        and (geometry.batch_axis is not None or geometry.rate == each.rate == 1)
    }
    own = {kind: values[key] for key, kind in reversed(contents.descriptions(name))}
    return own, {
        each.kind: values[key] for key, each in aligned.items() if each.rate == 1 and each.field not in out_of_step
    }


def _told(contents: Contents, name: str, geometry: Geometry) -> Steps | None:
    """Return the real steps of a field that is not in rows, from its own descriptions or else an aligned field's."""
    values, (own, leaders) = contents.values[name], _descriptions(contents, name, geometry)
    for found in (own, leaders) if geometry.rate == 1 else (own,):
        if "lengths" in found and not _stops_short(geometry):
            return Steps(_integers(found["lengths"], name), None, None)
        if "cu_seqlens" in found and geometry.batch_axis is None:
            return Steps(_integers(found["cu_seqlens"], name).diff(), None, None)
        if "mask" in found and geometry.batch_axis is not None:
            return _from_mask(found["mask"], values, name, geometry)
    if "lengths" in own and "lengths" in leaders:
        lengths, spans = (_integers(each["lengths"], name) for each in (own, leaders))
        return Steps(lengths, values.shape[geometry.time_axis or 0] - spans * geometry.rate, None)
    return None


def _stops_short(geometry: Geometry) -> bool:
    """Return whether a left-padded field may stop short of the right edge, so that its length hides its start."""
    return geometry.left and geometry.rate > 1


def _integers(value: Any, name: str) -> torch.Tensor:
    tensor = torch.as_tensor(value, device=getattr(value, "device", "cpu"))
    if tensor.is_floating_point():
        raise DataError(
            f"the lengths of {name!r} are {tensor.dtype}. Give numbers of steps, as integers. "
            "If they are fractions of the padded length, multiply by that and round."
        )
    return tensor.long()


def _from_mask(mask: Any, values: torch.Tensor, name: str, geometry: Geometry) -> Steps:
    """Return the real steps, which run from the first true step of each sample's mask to the last."""
    shape = [values.shape[geometry.batch_axis or 0], values.shape[geometry.time_axis or 0]]
    if list(getattr(mask, "shape", ())) != shape:
        raise DataError(
            f"field {name!r} has shape {list(values.shape)}, which does not fit its mask, and the batch does not hold "
            f"its lengths. A transform that changes one must change both, so that the mask is {shape}."
        )
    real = torch.as_tensor(mask, device=getattr(mask, "device", "cpu")) != 0
    begun, unfinished = real.cumsum(1) > 0, real.flip(1).cumsum(1).flip(1) > 0
    lengths = (begun & unfinished).sum(1)
    return Steps(lengths, (~begun).sum(1) * (lengths > 0), None)


def _in_rows(contents: Contents, name: str, geometry: Geometry) -> Steps | None:
    """Return where the gather would put samples of these lengths in rows, once the segments confirm it."""
    values, (own, leaders) = contents.values[name], _descriptions(contents, name, geometry)
    if geometry.rate == 1:
        own = leaders = leaders | own
    if "lengths" not in own or not {"lengths", "segments"} <= leaders.keys():
        return None
    spans = _integers(leaders["lengths"], name).cpu().numpy()
    width = values.shape[geometry.time_axis or 0] // geometry.rate
    starts, numbers, rows = places_in_rows(spans, width, len(values))
    fits = rows == len(values) and 0 <= spans.min(initial=0) <= spans.max(initial=0) <= width
    segments = np.zeros(rows * width, np.int64)
    if fits:
        segments[(starts - spans.cumsum() + spans).repeat(spans) + np.arange(spans.sum())] = numbers.repeat(spans)
    lengths = _integers(own["lengths"], name).cpu().numpy()
    fits = fits and lengths.shape == spans.shape and (lengths <= spans * geometry.rate).all()
    if not (fits and np.array_equal(segments, leaders["segments"].cpu().numpy().ravel())):
        raise DataError(
            f"field {name!r} is in rows, which no longer fit its lengths and segments. Put built-in transforms first."
        )
    return Steps(lengths.copy(), starts * geometry.rate, None)
