"""gpuloader's collating as a `collate_fn`, for loaders of torch's, such as the one that Accelerate makes.

Tested by tests/frameworks/test_hugging_face.py and tests/loader/test_resident.py.
"""

import dataclasses
import functools
from collections.abc import Iterable
from multiprocessing.reduction import ForkingPickler
from typing import Any, ClassVar

import torch
from torch.utils.data import get_worker_info

from gpuloader._compat import accelerate, callers
from gpuloader._compat.lazy_samples import LazySamples
from gpuloader._errors import DataError
from gpuloader._gather.program import BatchInfo
from gpuloader._gather.request import Request
from gpuloader._ops.context import context_of
from gpuloader._order.ranks import process_group
from gpuloader._pipeline.collation import Collation
from gpuloader._pipeline.transforming import transformed


class BatchIndices(list[int]):
    """A batch's indices, with the request that the `CollateFn` of the loader `loader_id` is to make the batch by.

    The request travels to a worker with the indices. Any other pickle of them is a plain list.
    """

    def __init__(self, indices: Iterable[int], loader_id: str, request: Request) -> None:
        super().__init__(indices)
        self.loader_id, self.request = loader_id, request

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class DealtIndices(BatchIndices):
    """`BatchIndices` that keep their request while Accelerate cuts and joins them to give each rank a whole batch."""

    def __getitem__(self, at: Any) -> Any:
        found = super().__getitem__(at)
        return DealtIndices(found, self.loader_id, self.request) if isinstance(at, slice) else found

    def __add__(self, other: Any) -> Any:
        return DealtIndices([*self, *other], self.loader_id, self.request)

    def __radd__(self, other: Any) -> Any:
        return DealtIndices([*other, *self], self.loader_id, self.request)


for _kind in (BatchIndices, DealtIndices):
    ForkingPickler.register(_kind, lambda batch: (BatchIndices, (list(batch), batch.loader_id, batch.request)))


@dataclasses.dataclass(eq=False, repr=False)
class CollateFn:
    """A `Collation` as a callable from a list of samples to a batch."""

    collation: Collation
    loader_id: str | None = None
    """Identifies the loader that made this object. None for a dataset's own `collate`."""
    replaced: Any = None
    """The `collate_fn` that the user gave that loader."""
    applies: dict[str, int] | None = None
    """The options of that loader that this object carries out, each with the `id` of its value."""
    _calls: int = 0
    last_applied: ClassVar[dict[str, int] | None] = None
    """The `applies` of the object that was called last. Lightning's copy of a loader has an equal one."""

    def __getstate__(self) -> dict[str, Any]:
        accelerate.check_running_dispatcher(self.not_batch_first)
        return vars(self)

    @functools.cached_property
    def not_batch_first(self) -> list[Any]:
        """The names of the time-major and packed fields."""
        fields = self.collation.collator.fields
        return [name for name, field in fields.items() if field.batch_first is False or field.layout == "packed"]

    def __call__(self, samples: Any) -> Any:
        collation = self.collation
        if self.not_batch_first:
            accelerate.check_running_dispatcher(self.not_batch_first)
        if collation.reuses_buffers:
            raise DataError(
                "reuse_buffers=True needs gpuloader's own loader, but this one was rebuilt, as Accelerate's prepare() "
                "does, and may read ahead. Drop reuse_buffers, or leave the loader out of prepare()."
            )
        request, CollateFn.last_applied = self._request(), self.applies or CollateFn.last_applied
        gatherer = samples.gatherer if isinstance(samples, LazySamples) else None
        if gatherer is not None and collation.gatherer_for is not None:
            gatherer = collation.gatherer_for(gatherer)
        info: BatchInfo | None
        if gatherer is not None and collation.serves(gatherer.schema):
            batch, info = gatherer.batch(samples.indices, request)
        else:
            batch, info = collation.collator.finish(collation.collator.prepare(samples), request)
        return transformed(collation.transforms, batch, context_of(info, request)) if collation.transforms else batch

    def _request(self) -> Request:
        """Return the request that came with the batch's indices, or else one whose random key counts the calls."""
        # torch gives a collate_fn only the samples, so the indices are taken from the function that fetched them.
        fetching = None if self.loader_id is None else callers.variables_of(callers.FETCH_SAMPLES)
        indices = None if fetching is None else fetching["possibly_batched_index"]
        if isinstance(indices, BatchIndices) and indices.loader_id == self.loader_id:
            return indices.request
        if not self.collation.is_random:
            return self.collation.request(())
        self._calls += 1
        worker = get_worker_info()  # A worker's count starts over in each epoch, but its seed is new.
        seed = torch.initial_seed() if self.collation.seed is None else int(self.collation.seed)
        return self.collation.request((seed, self._calls, worker.seed if worker else 0, process_group()[0]))


@dataclasses.dataclass(eq=False, repr=False)
class AssignedCollateFn:
    """A function that the user assigned to a loader's `collate_fn`, and that must call the `original` one."""

    function: Any
    original: CollateFn
    _is_checked: bool = False

    def __call__(self, samples: Any) -> Any:
        CollateFn.last_applied = None
        batch = self.function(samples)
        if not self._is_checked and CollateFn.last_applied != self.original.applies:
            raise DataError(
                f"the collate_fn that was assigned to this loader would drop its "
                f"{' and '.join(self.original.applies or ())}. Have the new function call the loader's earlier "
                "collate_fn, or build another loader with DataLoader(..., collate_fn=...)."
            )
        self._is_checked = True
        return batch
