"""`Collation`: how a loader turns samples into batches, as chosen from its options and its dataset."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, SupportsInt, cast

import torch
from torch.utils.data import default_convert

from gpuloader import _runtime
from gpuloader._errors import DataError
from gpuloader._gather.gatherer import Gatherer
from gpuloader._gather.program import BatchInfo
from gpuloader._gather.request import Request
from gpuloader._gather.shaping import UNSHAPED, Shaping, check_cropped
from gpuloader._gather.view import View
from gpuloader._ops.op import Op, is_op
from gpuloader._pipeline.corpus import Corpus
from gpuloader._pipeline.leading_crops import with_leading_crops
from gpuloader._pipeline.options import DATASET_OPTIONS, Options
from gpuloader._pipeline.padding import PaddingCollator
from gpuloader._pipeline.ready_made import ReadyMadeCollator
from gpuloader._pipeline.transforming import leading_ops
from gpuloader._schema.declared import Fields
from gpuloader._schema.schema import Schema
from gpuloader._schema.spec import Target

_SHAPING_OPTIONS = ("crop", "sort_within_batch", "num_shapes", "row_length")


class Collator(Protocol):
    """Collates a list of samples in two steps. `PaddingCollator` pads them, and `ReadyMadeCollator` lets the user."""

    fields: Fields
    device: torch.device | None

    def prepare(self, samples: Any, /) -> Any:
        """Do the step that may run in a worker. The result has `pin_memory()`, and tells if it is all `on_host`."""

    def finish(self, prepared: Any, request: Request, /) -> tuple[Any, BatchInfo | None]:
        """Return the batch on its devices, and what the gather knows of the batch if there was a gather."""


@dataclasses.dataclass(frozen=True, eq=False)
class Collation:
    """What a loader does to every batch, whichever samples the batch has."""

    collator: Collator
    """Collates the samples that cannot be gathered straight from a store."""
    schema: Schema | None = None
    """The schema of the stores that can be gathered from."""
    shaping: Shaping = UNSHAPED
    transforms: tuple[Callable[[Any], Any], ...] = ()
    seed: SupportsInt | None = None
    reuses_buffers: bool = False
    by_length: bool = False
    """Whether each epoch's plan brings a shaping of its own. `shaping` is then that of the first plan."""
    gatherer_for: Callable[[Gatherer], Gatherer] | None = None
    """For a loader with `fields` or `outputs` over resident data: from a dataset's gatherer to one with `schema`."""

    def resolved(self, shaping: Shaping) -> Shaping:
        """Return `shaping` checked and keyed by field name, or unchanged if the schema is not known yet."""
        if self.schema is None or not self.schema.fields or shaping is UNSHAPED:
            check_cropped(shaping.crop, self.collator.fields)
            return shaping
        return shaping.resolved(self.schema)

    def serves(self, schema: Schema) -> bool:
        """Tell whether batches can be gathered straight from stores that have this schema."""
        return self.schema is not None and (schema is self.schema or not self.schema.difference(schema))

    def request(self, key: tuple[int, ...], planned: Shaping | None = None) -> Request:
        """Return the request for batches with this random key, in an epoch whose plan has the shaping `planned`."""
        shaping = planned if self.by_length and planned is not None else self.shaping
        ops = leading_ops(self.transforms)
        # An output that is left in its column has no buffer to reuse.
        waveforms = (
            ()
            if self.reuses_buffers
            else tuple(dict.fromkeys(op.field for op in ops if op._takes_waveforms and not _counts_back(op.field)))
        )
        return Request(shaping, key, defers_writing=bool(ops), left_in_columns=waveforms, later_crops=self.later_crops)

    @property
    def later_crops(self) -> tuple[tuple[str | int, int], ...]:
        """The output and the window of each `Crop` among the transforms, wherever it stands."""
        ops = cast(list[Op], list(filter(is_op, self.transforms)))
        return tuple((op.field, op._as_window.length) for op in ops if op._as_window)

    @property
    def is_random(self) -> bool:
        """Whether making a batch may draw random numbers."""
        return bool(self.shaping.crop or self.transforms)


def _counts_back(field: str | int) -> bool:
    """Tell whether this is a position from the end, which may be that of a field that an earlier op adds."""
    return isinstance(field, int) and field < 0


class DatasetInfo(NamedTuple):
    """All that a loader's parts know about the `GPUDataset`s or sources in its dataset. See `_members.describe`."""

    options: Options
    """The loader's options. Unlike joined datasets fill the gaps, and any that `collation` applies are left out."""
    sample_rates: Mapping[str, int]
    """The rates that the dataset declares, by field, if they hold for the batches."""
    collation: Collation | None
    """How a resident dataset collates its own samples. None for a dataset that is streamed."""
    view_of: Callable[[Any], View] | None
    """Gives the stored samples behind a resident dataset, as it is now. None for a dataset that is streamed."""
    shardable: list[bool]
    """For each `GPUDataset`, whether it was loaded with `shard=True`."""
    are_alike: bool
    """Whether the `GPUDataset`s can be gathered from together."""
    is_unchanged: bool
    """Whether the dataset is resident and gives its stored samples, with no `__getitem__` of the user's."""
    corpus: Corpus | None
    """What the dataset declares, if it is made of sources from `read`."""

    @property
    def is_gatherable(self) -> bool:
        """Whether one gather gives a batch. If not, the samples are made and then collated."""
        return self.is_unchanged and self.are_alike


def build_collation(info: DatasetInfo, collate_fn: Any, *, batched: bool) -> Collation:
    """Return the collation that a loader's options ask for, before its order has added to it.

    Args:
        collate_fn: The user's own callable, or the `Collation` of a `collate` of gpuloader's, or None.
        batched: Whether the loader hands lists of samples to be collated.
    """
    options, own = info.options, info.collation
    if options.row_length and own is not None and not info.is_gatherable:
        raise DataError(
            "row_length plans from the stored lengths, so it needs a GPUDataset, or a Subset or ConcatDataset of like "
            "ones, with no __getitem__ of your own. Wrap this dataset in GPUDataset."
        )
    device = None if options.device is None else _runtime.existing_device(options.device, "the loader")
    arguments = options.fields or {}, options.names, options.outputs, device or (own.collator.device if own else None)
    base, misplaced = own if collate_fn is None else collate_fn, options.given(DATASET_OPTIONS)
    if not batched or not isinstance(base, Collation | None):
        if unusable := options.given(_SHAPING_OPTIONS):
            raise DataError(
                f"{' and '.join(unusable)} cannot apply to a ready-made batch; "
                "drop the collate_fn and give a batch_size, so that gpuloader collates"
            )
        base = Collation(ReadyMadeCollator(collate_fn or default_convert, *arguments, _named_targets(own)))
    elif base is None and info.corpus is not None:
        info.corpus.check_alike()
        base = Collation(PaddingCollator(info.corpus.fields, *arguments[1:]))
    elif base is None or (misplaced and collate_fn is None and not info.is_gatherable):
        base = Collation(PaddingCollator(*arguments))
    elif misplaced:
        misplaced = options.given(("device", "names")) or misplaced
        raise DataError(
            f"pass {' and '.join(misplaced)} to GPUDataset, not to the loader: "
            "it settles them when it is built. To change them, make another: GPUDataset(data, ...) copies nothing"
        )
    collator = base.collator
    if info.sample_rates and isinstance(collator, PaddingCollator):
        collator = collator.at_rates(info.sample_rates)
    shaping, transforms = Shaping(options.windows, options.sort_within_batch), options.transforms
    if isinstance(collator, PaddingCollator):
        shaping, transforms = with_leading_crops(shaping, transforms, base.schema, collator.outputs)
    seed = None if options.seed is None else int(options.seed)
    return Collation(
        collator,
        base.schema,
        UNSHAPED if shaping == UNSHAPED else shaping,
        transforms,
        seed,
        options.reuse_buffers,
        options.by_length,
        gatherer_for=base.gatherer_for,
    )


def _named_targets(own: Collation | None) -> dict[str, Target]:
    """Return where a resident dataset sends those of its fields that name a device."""
    if own is None or own.schema is None:
        return {}
    return {name: spec.target for name, spec in own.schema.specs.items() if own.schema.fields[name].device is not None}
