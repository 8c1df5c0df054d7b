"""`Normalize`."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from gpuloader import _runtime
from gpuloader._errors import DataError
from gpuloader._kernels.features import GIVEN_STATISTICS, OWN_STATISTICS, Statistics
from gpuloader._kernels.stages import Queue
from gpuloader._ops.op import Op
from gpuloader._ops.seq import Seq, SeqSpec
from gpuloader.transforms import _features, _torch_forms


class Normalize(Op):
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

    def __init__(
        self,
        field: str | int = "data",
        *,
        mean: float | Sequence[float] | torch.Tensor | None = None,
        std: float | Sequence[float] | torch.Tensor | None = None,
        eps: float = 1e-5,
        axis: int | None = None,
    ) -> None:
        _features.check_axis("Normalize", axis)
        if (mean is None) != (std is None):
            raise DataError("Normalize: give both mean and std, or neither to normalise each utterance by its own")
        self._field, self._eps, self._axis = field, eps, axis
        self._given = [
            torch.as_tensor(each, dtype=torch.float64, device="cpu") for each in (mean, std) if each is not None
        ]
        if self._given and not (self._given[0].isfinite().all() and (self._given[1] > 0).all()):
            raise DataError("Normalize: mean must be finite and std must be positive")

    def _plan(self, spec: SeqSpec) -> SeqSpec:
        step = spec.geometry.step_shape or ()
        for statistic in self._given:
            sizes = zip(reversed(statistic.shape), reversed(step), strict=False)
            if statistic.ndim > len(step) or any(size not in (1, wanted) for size, wanted in sizes):
                raise DataError(
                    f"the statistics have shape {list(statistic.shape)}, but one step of field {spec.name!r} has "
                    f"shape {list(step)}; give a number, or values of that shape"
                )
        return spec

    def _apply(self, seq: Seq, draws: Any, queue: Queue) -> Seq:
        if not _features.suits_kernels(seq) or any(each.requires_grad for each in self._given):
            return _torch_forms.applied(_torch_forms.normalized, seq, queue, self._given, self._eps)
        if self._given:
            return _features.queued(
                seq, queue, self._empty, statistics=Statistics(GIVEN_STATISTICS, 0, self._table(seq))
            )
        return _features.queued(seq, queue, self._empty, statistics=Statistics(OWN_STATISTICS, float(self._eps)))

    @functools.cached_property
    def _tables(self) -> dict[Any, tuple[Any, torch.Tensor]]:
        return {}

    def _table(self, seq: Seq) -> torch.Tensor:
        """The mean and scale of each feature, on the field's device. Each stream has its own, and so need not wait."""
        device, step = seq.values.device, seq.geometry.step_shape or ()
        key = step, device, _runtime.stream_reader(device)() if _runtime.is_cuda(device) else 0
        values = [each.numpy().tobytes() for each in self._given]  # They may be the user's, who may update them.
        if self._tables.get(key, (None,))[0] != values:
            mean, std = (each.expand(step) for each in self._given)
            self._tables[key] = values, _runtime.move(torch.stack([mean, 1 / std]).float().contiguous(), device)
        return self._tables[key][1]
