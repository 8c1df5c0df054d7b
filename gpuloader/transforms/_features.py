"""`Normalize` and `SpecAugment`, and the choice between their kernels and their torch forms."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd.forward_ad import unpack_dual

from gpuloader import _runtime
from gpuloader._errors import DataError
from gpuloader._gather.buffers import Recycler
from gpuloader._kernels import transform as kernels
from gpuloader._kernels.host import Pending
from gpuloader._kernels.transform import Masks
from gpuloader._pipeline.transforming import BuiltInTransform, rng, running
from gpuloader._types import Ints
from gpuloader.transforms import _torch_forms
from gpuloader.transforms._sequence import SequenceField

_KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_copies = Recycler(torch.float32)


class _FeatureTransform(BuiltInTransform):
    _writes_pending = True

    @staticmethod
    def _apply_all(steps: Sequence[Any], batch: Any, owned: bool) -> Any:
        rest, made = list(steps), set()
        pending = None
        if owned and (context := running.get()) and (info := context.info):
            pending, info.pending = info.pending, None
        while rest:
            normalize = rest.pop(0) if isinstance(rest[0], Normalize) else None
            name, axis = (rest[0].field, rest[0].axis) if normalize is None else (normalize._field, normalize._axis)
            follows = rest and isinstance(rest[0], SpecAugment) and (rest[0].field, rest[0].axis) == (name, axis)
            augment = rest.pop(0) if follows else None
            field = SequenceField(batch, name, "SpecAugment" if normalize is None else "Normalize", owned, axis)
            tensor = _transformed(field, normalize, augment, owned or name in made, pending)
            batch = batch if tensor is field.tensor and not field.is_copy else field.replaced(tensor)
            made.add(name)
            pending = None
        return batch


def _transformed(
    field: SequenceField,
    normalize: "Normalize | None",
    augment: "SpecAugment | None",
    owned: bool,
    pending: Pending | None,
) -> torch.Tensor:
    """The field after one or both, in one pass. If it is `owned`, nobody else holds it, and it may be overwritten."""
    tensor = field.tensor
    assert pending is None or any(tensor is out for out in pending.outs), "the batch was copied before it was written"
    given = None if normalize is None else normalize._checked_statistics(field)
    masks = Masks() if augment is None else augment._draw(field)
    if augment is not None or isinstance(field.lengths, np.ndarray) or field.lengths.is_cpu:
        field.refuse_capture()
    places = _places(field, given, masks) if owned or _is_ordinary(tensor) else None
    in_place = owned and tensor.dtype == torch.float32
    if pending is not None and (places is None or not in_place):
        pending.write()
        pending = None
    if places is None:
        if normalize is not None:
            tensor = _torch_forms.normalized(tensor, field, given, normalize._eps)
        return tensor if augment is None else _torch_forms.masked(tensor, field, masks)

    result = tensor
    if not in_place:
        result = _copies.empty(*tensor.shape) if tensor.is_cpu else tensor.new_empty(tensor.shape, dtype=torch.float32)
    eps, table = (None, None) if normalize is None else (float(normalize._eps), normalize._table(field))
    kernels.run(tensor, result, field.layout, *places, eps, table, masks, pending)
    if result.dtype == tensor.dtype:
        return result
    return tensor.copy_(result) if owned else result.to(tensor.dtype)


def _is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether it is plain memory, with no autograd, tracer or function transform following what is done to it."""
    if type(tensor) is not torch.Tensor or tensor.requires_grad or torch.compiler.is_compiling():
        return False
    try:
        tensor.data_ptr()
    except RuntimeError:  # Under vmap, say.
        return False
    return not torch.jit.is_tracing() and unpack_dual(tensor).tangent is None  # type: ignore[attr-defined, no-untyped-call]


def _places(field: SequenceField, given: list[torch.Tensor] | None, masks: Masks) -> tuple[Ints, Ints] | None:
    """Each sample's offset and length, or None if this is work for the torch forms."""
    tensor, lengths = field.tensor, field.lengths
    if tensor.dtype not in _KERNEL_DTYPES or any(each.requires_grad for each in given or ()):
        return None
    if masks.value and abs(masks.value) > torch.finfo(tensor.dtype).max and math.isfinite(masks.value):
        return None  # torch refuses it.
    if isinstance(lengths, torch.Tensor):
        if not (lengths.is_cpu and _is_ordinary(lengths)):
            return None
        lengths = lengths.long().contiguous().numpy()
    offsets = kernels.offsets_of(tensor, field.layout, lengths, field.lead, masks.time_masks + masks.freq_masks)
    return None if offsets is None else (offsets, lengths)


def _check_axis(transform: str, axis: Any) -> None:
    if axis is not None and type(axis) is not int:
        raise DataError(f"{transform}: axis must be an integer, the time axis of one sample; found {axis!r}")


@dataclasses.dataclass(frozen=True)
class SpecAugment(_FeatureTransform):
    """Masks bands of frequency and stretches of time, drawn for each sample and inside its true length.

    Frequency is the last axis of a sample other than time. A loader's `seed` fixes the masks.

    Attributes:
        field: The field's name, or its position.
        freq_masks: How many bands to mask.
        freq_width: The most bins in a band. Each width from 0 up is equally likely.
        time_masks: How many stretches to mask.
        time_width: The most steps in a stretch.
        time_ratio: The largest share of its sample that a stretch may cover.
        value: What masked entries become.
        axis: One sample's time axis, for a field that your own transform made, beside its `<name>_lengths`.
    """

    __module__ = "gpuloader.transforms"

    field: str | int = "data"
    _: dataclasses.KW_ONLY
    freq_masks: int = 2
    freq_width: int = 27
    time_masks: int = 2
    time_width: int = 100
    time_ratio: float = 0.2
    value: float = 0.0
    axis: int | None = None

    def __post_init__(self) -> None:
        _check_axis("SpecAugment", self.axis)
        for name in ("freq_masks", "freq_width", "time_masks", "time_width"):
            if type(count := getattr(self, name)) is not int or count < 0:
                raise DataError(f"SpecAugment: {name} must be an integer from 0 up; found {count!r}")
        if not 0 <= self.time_ratio <= 1:
            raise DataError(f"SpecAugment: time_ratio must be from 0 to 1; found {self.time_ratio!r}")

    def _draw(self, field: SequenceField) -> Masks:
        if self.freq_masks and not field.step_shape:
            raise DataError(f"SpecAugment: field {self.field!r} has no axis but time; pass freq_masks=0")
        # Whole numbers, so that the masks are the same on every device.
        draws = rng().integers(0, 2**62, (2, len(field.lengths), self.time_masks + self.freq_masks))
        bounds = min(self.freq_width, 2**62), min(self.time_width, 2**62), round(self.time_ratio * 2**20)
        return Masks(self.time_masks, self.freq_masks, bounds, self.value, draws)


class Normalize(_FeatureTransform):
    """Subtracts a mean and divides by a standard deviation, for each feature.

    Args:
        field: The field's name, or its position.
        mean: A number, or values that broadcast against one step of a sample, such as `[80]` for a mel in either
            layout. Give both this and `std`, or neither to use each utterance's own over its real steps.
        std: As `mean`, and positive.
        eps: Added to an utterance's own variance, which is not corrected for bias.
        axis: One sample's time axis, for a field that your own transform made, beside its `<name>_lengths`.
    """

    __module__ = "gpuloader.transforms"
    _axis: int | None = None  # Earlier releases pickled none.

    def __init__(
        self,
        field: str | int = "data",
        *,
        mean: float | Sequence[float] | torch.Tensor | None = None,
        std: float | Sequence[float] | torch.Tensor | None = None,
        eps: float = 1e-5,
        axis: int | None = None,
    ) -> None:
        _check_axis("Normalize", axis)
        if (mean is None) != (std is None):
            raise DataError("Normalize: give both mean and std, or neither to normalise each utterance by its own")
        self._field, self._eps, self._axis = field, eps, axis
        self._given = [
            torch.as_tensor(each, dtype=torch.float64, device="cpu") for each in (mean, std) if each is not None
        ]
        if self._given and not (self._given[0].isfinite().all() and (self._given[1] > 0).all()):
            raise DataError("Normalize: mean must be finite and std must be positive")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_tables"}

    def _checked_statistics(self, field: SequenceField) -> list[torch.Tensor] | None:
        step = field.step_shape
        for statistic in self._given:
            sizes = zip(reversed(statistic.shape), reversed(step), strict=False)
            if statistic.ndim > len(step) or any(size not in (1, wanted) for size, wanted in sizes):
                raise DataError(
                    f"Normalize: the statistics have shape {list(statistic.shape)}, but one step of field "
                    f"{self._field!r} has shape {list(step)}; give a number, or values of that shape"
                )
        return self._given or None

    @functools.cached_property
    def _tables(self) -> dict[Any, tuple[Any, torch.Tensor]]:
        return {}

    def _table(self, field: SequenceField) -> torch.Tensor | None:
        """The mean and scale of each feature, on the field's device. Each stream has its own, and so need not wait."""
        if not self._given:
            return None
        device, step = field.tensor.device, field.step_shape
        key = step, device, _runtime.stream_reader(device)() if _runtime.is_cuda(device) else 0
        values = [each.numpy().tobytes() for each in self._given]  # They may be the user's, who may update them.
        if self._tables.get(key, (None,))[0] != values:
            mean, std = (each.expand(step) for each in self._given)
            self._tables[key] = values, _runtime.move(torch.stack([mean, 1 / std]).float().contiguous(), device)
        return self._tables[key][1]
