"""`SpecAugment`."""

import dataclasses
import math

import torch

from gpuloader._errors import DataError
from gpuloader._kernels.features import Masks
from gpuloader._kernels.stages import Queue
from gpuloader._ops.context import Draws
from gpuloader._ops.op import Op
from gpuloader._ops.seq import Seq, SeqSpec
from gpuloader.transforms import _features, _torch_forms


@dataclasses.dataclass(frozen=True)
class SpecAugment(Op):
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
    _is_random = True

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
        _features.check_axis("SpecAugment", self.axis)
        for name in ("freq_masks", "freq_width", "time_masks", "time_width"):
            if type(count := getattr(self, name)) is not int or count < 0:
                raise DataError(f"SpecAugment: {name} must be an integer from 0 up; found {count!r}")
        if not 0 <= self.time_ratio <= 1:
            raise DataError(f"SpecAugment: time_ratio must be from 0 to 1; found {self.time_ratio!r}")

    _field = property(lambda self: self.field)
    _axis = property(lambda self: self.axis)

    def _plan(self, spec: SeqSpec) -> SeqSpec:
        if self.freq_masks and not spec.geometry.step_shape:
            raise DataError(f"field {spec.name!r} has no axis but time; pass freq_masks=0")
        return spec

    def _apply(self, seq: Seq, draws: Draws, queue: Queue) -> Seq:
        shape = 2, len(seq.lengths), self.time_masks + self.freq_masks
        bounds = min(self.freq_width, 2**62), min(self.time_width, 2**62), round(self.time_ratio * 2**20)
        masks = Masks(self.time_masks, self.freq_masks, bounds, self.value)
        overflows = self.value and torch.finfo(seq.values.dtype).max < abs(self.value) < math.inf  # torch refuses that.
        if overflows or not _features.suits_kernels(seq):
            # Whole numbers, and the same that the kernels make of their words, so that the masks are too.
            numbers = draws.generator().integers(0, 2**62, shape)
            return _torch_forms.applied(_torch_forms.masked, seq, queue, masks, numbers)
        return _features.queued(seq, queue, self._empty, masks=masks._replace(draws=draws.words(math.prod(shape))))
