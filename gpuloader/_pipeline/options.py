"""The loader's own arguments: checking them, and the collation that they ask for."""

import dataclasses
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.utils.data import default_convert

from gpuloader import _runtime
from gpuloader._errors import DataError
from gpuloader._field import MAX_STEPS
from gpuloader._gather.shaping import UNSHAPED, Shaping
from gpuloader._pipeline.collation import Collation
from gpuloader._pipeline.padding import PaddingCollator
from gpuloader._pipeline.ready_made import ReadyMadeCollator
from gpuloader._pipeline.transforming import steps_of
from gpuloader._schema import declared
from gpuloader._schema.outputs import Outputs, check_outputs
from gpuloader._schema.spec import Target
from gpuloader._types import DeviceLike

_DATASET_OPTIONS = ("device", "fields", "names", "outputs")
_SHAPING_OPTIONS = ("crop", "sort_within_batch", "num_shapes", "row_length")
_NOT_WITH_ROWS = {
    "max_tokens": "a batch already has batch_size times row_length steps",
    "num_shapes": "rows already have one length",
    "sort_within_batch": "a batch's samples come in the order of its rows",
    "crop": "rows hold whole samples",
}


@dataclasses.dataclass(frozen=True, eq=False)
class Options:
    device: DeviceLike | None
    fields: declared.Fields | None
    names: Sequence[str] | None
    outputs: Outputs | None
    transform: Callable[[Any], Any] | Sequence[Callable[[Any], Any]] | None
    seed: int | None
    bucket_by: Any
    max_tokens: int | None
    num_shapes: int | None
    sort_within_batch: str | int | None
    crop: Mapping[Any, int] | None
    reuse_buffers: bool = False
    row_length: int | None = None

    def __post_init__(self) -> None:
        declared.check_fields(self.fields)
        if self.outputs is not None:
            check_outputs(self.outputs)
        for step in (step for step in self.transforms if not callable(step)):
            raise DataError(f"transform must be one callable from batch to batch, or a list of them; found {step!r}")
        if type(self.reuse_buffers) is not bool:
            raise DataError(f"reuse_buffers must be True or False; found {self.reuse_buffers!r}")
        if self.crop is not None and not isinstance(self.crop, Mapping):
            raise DataError(f"crop must map fields to window lengths, as in {{'mel': 32}}; found {self.crop!r}")
        if self.sort_within_batch is not None and type(self.sort_within_batch) not in (str, int):
            raise DataError(f"sort_within_batch must be a field's name; found {self.sort_within_batch!r}")
        counts = {"max_tokens": self.max_tokens, "num_shapes": self.num_shapes, "row_length": self.row_length}
        for name, value in {**counts, **{f"crop[{key!r}]": n for key, n in (self.crop or {}).items()}}.items():
            if (value is not None or name not in counts) and not (is_whole(value) and value):
                raise DataError(f"{name} must be a positive integer; found {value!r}")
            if int(value or 0) > (most := 2**63 - 1 if name == "max_tokens" else MAX_STEPS):
                raise DataError(f"{name} must be at most {most:,}; found {value!r}")
        if self.seed is not None and not is_whole(self.seed):
            raise DataError(f"seed must be an integer from 0 up; found {self.seed!r}")
        for name in self.given(tuple(_NOT_WITH_ROWS)) if self.row_length else ():
            raise DataError(f"row_length cannot be combined with {name}: {_NOT_WITH_ROWS[name]}. Drop one of the two.")
        if self.row_length and self.bucket_by is not None and type(self.bucket_by) not in (str, int):
            raise DataError("with row_length, bucket_by must name the field to pack; it cannot be a list of lengths")

    def check_batch_size(self, batch_size: Any) -> None:
        """Only its upper limit, since torch checks the rest."""
        if is_whole(batch_size) and int(batch_size) > (most := MAX_STEPS if self.row_length else 2**63 - 1):
            raise DataError(f"batch_size must be at most {most:,}; found {batch_size!r}")

    def given(self, names: Sequence[str] | None = None) -> list[str]:
        """The names of those that were given."""
        values = ((name, getattr(self, name)) for name in names or vars(self))
        return [name for name, value in values if value is not None and (name != "reuse_buffers" or value)]

    @property
    def transforms(self) -> tuple[Any, ...]:
        return steps_of(self.transform)

    @property
    def by_length(self) -> bool:
        return bool(self.given(("bucket_by", "max_tokens", "num_shapes", "row_length")))

    @property
    def is_seeded(self) -> bool:
        """Whether the loader has a seed, given or not."""
        return self.seed is not None or self.by_length

    @property
    def windows(self) -> dict[Any, int]:
        return {key: int(window) for key, window in (self.crop or {}).items()}

    def collation(self, collate_fn: Any, own: Collation | None, *, batched: bool, unchanged: bool) -> Collation:
        """The loader's collation, but for what batching by length adds.

        Args:
            collate_fn: The user's, if any. For one of ours, its `Collation`.
            own: A resident dataset's.
            unchanged: Whether the dataset gives its stored samples unchanged.
        """
        if self.row_length and not unchanged:
            raise DataError(
                "row_length packs samples straight from a GPUDataset, or a Subset or ConcatDataset of like ones, with "
                "no __getitem__ of your own. Wrap this dataset in GPUDataset."
            )
        device = None if self.device is None else _runtime.existing_device(self.device, "the loader")
        options = (self.fields or {}, self.names, self.outputs, device or (own.collator.device if own else None))
        ours = collate_fn if isinstance(collate_fn, Collation) else own if collate_fn is None else None
        misplaced = self.given(_DATASET_OPTIONS)
        if not batched or (collate_fn is not None and ours is None):
            if unusable := self.given(_SHAPING_OPTIONS):
                raise DataError(
                    f"{' and '.join(unusable)} cannot apply to a ready-made batch; "
                    "drop the collate_fn and give a batch_size, so that gpuloader collates"
                )
            base = Collation(ReadyMadeCollator(collate_fn or default_convert, *options, _named_targets(own)))
        elif ours is None or (misplaced and collate_fn is None and not unchanged):
            base = Collation(PaddingCollator(*options))
        elif not misplaced:
            base = ours
        else:
            raise DataError(
                f"pass {' and '.join(misplaced)} to GPUDataset, not to the loader: "
                "it settles them when it is built. To change them, make another: GPUDataset(data, ...) copies nothing"
            )
        shaping = UNSHAPED
        if self.crop or self.sort_within_batch is not None:
            shaping = Shaping(self.windows, self.sort_within_batch)
        seed = None if self.seed is None else int(self.seed)
        return Collation(base.collator, base.schema, shaping, self.transforms, seed, self.reuse_buffers)


def _named_targets(own: Collation | None) -> dict[str, Target]:
    """Where a resident dataset sends the fields that name a device."""
    if own is None or own.schema is None:
        return {}
    return {name: spec.target for name, spec in own.schema.specs.items() if own.schema.fields[name].device is not None}


def is_whole(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0
