"""`Normalize`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gpuloader import _runtime
from gpuloader._errors import DataError
from gpuloader._kernels.features import GIVEN_STATISTICS, OWN_MEAN, OWN_STATISTICS, Statistics
from gpuloader._kernels.stages import Queue, constant
from gpuloader._ops.padding import laid_out
from gpuloader._ops.seq import Seq, SeqSpec
from gpuloader.transforms._features import BatchFirstView, FeatureOp


class Normalize(FeatureOp):
    """Subtracts a mean and divides by a standard deviation, for each feature.

    Args:
        field: The field's name or position.
        mean: A number, or values that broadcast against one step of a sample, such as `[80]` for a mel whose time
            axis is first or last. With neither `mean` nor `std`, each utterance's own are taken over its real steps.
        std: The positive standard deviation, given in the same way as `mean`.
        eps: What is added to an utterance's own variance, which is not corrected for bias.
        variance: Whether to divide by the deviation. With False, only the mean is subtracted, and `std` is left out.
        axis: One sample's time axis, for a field that your own transform made, beside its `<name>_lengths`.
    """

    def __init__(
        self,
        field: str | int = "data",
        *,
        mean: float | Sequence[float] | torch.Tensor | None = None,
        std: float | Sequence[float] | torch.Tensor | None = None,
        eps: float = 1e-5,
        variance: bool = True,
        axis: int | None = None,
    ) -> None:
        self.field, self._eps, self._variance, self.axis = field, eps, variance, axis
        self._check_axis()
        self._require(isinstance(variance, bool), "variance", "True or False", variance)
        if not variance:
            self._require(std is None, "std", "left out with variance=False", std)
            std = None if mean is None else 1
        if (mean is None) != (std is None):
            raise DataError("Normalize: give both mean and std, or neither to normalise each utterance by its own")
        self._given = [
            torch.as_tensor(each, dtype=torch.float64, device="cpu") for each in (mean, std) if each is not None
        ]
        if self._given:
            self._require(self._given[0].isfinite().all(), "mean", "finite", mean)
            self._require((self._given[1] > 0).all(), "std", "positive", std)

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

    def _suits_kernel(self, seq: Seq) -> bool:
        return super()._suits_kernel(seq) and not any(each.requires_grad for each in self._given)

    def _enqueue(self, seq: Seq, draws: Any, queue: Queue) -> Seq:
        if self._given:
            # The values are in the key, since the user may update the tensors in place.
            key = seq.geometry.step_shape or (), *((each.shape, each.numpy().tobytes()) for each in self._given)
            given = constant(_mean_and_scale, key, seq.values.device)
            return self._queued(seq, queue, statistics=Statistics(GIVEN_STATISTICS, 0, given))
        kind = OWN_STATISTICS if self._variance else OWN_MEAN
        return self._queued(seq, queue, statistics=Statistics(kind, float(self._eps)))

    def _apply(self, seq: Seq, draws: Any) -> Seq:
        steps, dtype = BatchFirstView(seq), seq.values.dtype
        values = steps.values.to(torch.promote_types(dtype, torch.float32))
        if self._given:
            mean, std = (_on_device(each.to(values.dtype), values.device) for each in self._given)
            result = (values - mean) / std
        else:
            count = steps.per_step(steps.lengths.clamp(min=1)[:, None])[:, 0]
            result = values - steps.spread(steps.total(values) / count)
            if self._variance:
                result = result * steps.spread((steps.total(result.square()) / count + self._eps).rsqrt())
        return seq._replace(values=laid_out(torch.where(steps.real, result.to(dtype), steps.values), seq.geometry))


def _mean_and_scale(key: tuple[Any, ...]) -> Any:
    """Return `[2, features]` for the kernel, from a step's shape, and the shape and bytes of each statistic."""
    step, *given = key
    mean, std = (np.broadcast_to(np.frombuffer(data).reshape(shape), step).ravel() for shape, data in given)
    return np.stack([mean, 1 / std])


def _on_device(statistic: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Move a statistic. In a CUDA graph, which must not read host memory that will be gone, it goes as arguments."""
    if not _runtime.is_cuda(device) or torch.compiler.is_compiling() or not _runtime.is_capturing():
        return _runtime.move(statistic, device)
    numbers = torch.zeros(statistic.numel(), dtype=statistic.dtype, device=device)
    torch._foreach_add_(numbers.split(1), statistic.ravel().tolist())
    return numbers.view(statistic.shape)
