"""`Collation`: how a loader turns samples into batches."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Protocol, SupportsInt

import torch

from gpuloader._gather.program import BatchInfo
from gpuloader._gather.request import Request
from gpuloader._gather.shaping import UNSHAPED, Shaping
from gpuloader._pipeline.padding import PaddingCollator
from gpuloader._pipeline.transforming import leading_ops
from gpuloader._schema.declared import Fields
from gpuloader._schema.schema import Schema


class Collator(Protocol):
    """Collates a list of samples in two steps: `PaddingCollator`, or `ReadyMadeCollator` for the user's own."""

    fields: Fields
    device: torch.device | None

    def prepare(self, samples: Any, /) -> Any:
        """The step that may run in a worker. Its result has `pin_memory()`, and tells if it is all `on_host`."""

    def finish(self, prepared: Any, request: Request, /) -> tuple[Any, BatchInfo | None]:
        """The batch, on its devices."""


@dataclasses.dataclass(frozen=True, eq=False)
class Collation:
    collator: Collator
    """For samples that are not gathered straight from a store."""
    schema: Schema | None = None
    """Of the stores that it may gather from."""
    shaping: Shaping = UNSHAPED
    transforms: tuple[Callable[[Any], Any], ...] = ()
    seed: SupportsInt | None = None
    reuses_buffers: bool = False
    planned_shaping: Callable[[], Shaping] | None = None
    """For batching by length: `shaping`, with what the epoch's plan adds."""

    def resolved(self, shaping: Shaping) -> Shaping:
        """Checked and keyed by name, if the schema is known yet."""
        if self.schema is None or not self.schema.fields or shaping is UNSHAPED:
            return shaping
        return shaping.resolved(self.schema)

    def at_rates(self, sample_rates: Mapping[str, int]) -> "Collation":
        """For a dataset that declares these sample rates."""
        if not (sample_rates and isinstance(self.collator, PaddingCollator)):
            return self
        return dataclasses.replace(self, collator=self.collator.at_rates(sample_rates))

    def serves(self, schema: Schema) -> bool:
        return self.schema is not None and (schema is self.schema or not self.schema.difference(schema))

    def request(self, key: tuple[int, ...]) -> Request:
        shaping = self.shaping if self.planned_shaping is None else self.planned_shaping()
        ops = leading_ops(self.transforms)
        # An output that is left in its column has no buffer to reuse.
        waveforms = (
            ()
            if self.reuses_buffers
            else tuple(dict.fromkeys(op._field for op in ops if op._takes_waveforms and not _counts_back(op._field)))
        )
        return Request(shaping, key, defers_writing=bool(ops), left_in_columns=waveforms)

    @property
    def is_random(self) -> bool:
        return bool(self.shaping.crop or self.transforms)


def _counts_back(field: str | int) -> bool:
    """A position from the end may be that of a field which an earlier op adds."""
    return isinstance(field, int) and field < 0
