"""The arguments that gpuloader's `DataLoader` adds to torch's, and their checks."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gpuloader._errors import DataError
from gpuloader._field import MAX_STEPS, is_integral
from gpuloader._pipeline.transforming import steps_of
from gpuloader._schema import declared
from gpuloader._schema.outputs import Outputs, check_outputs
from gpuloader._types import DeviceLike

DATASET_OPTIONS = ("device", "fields", "names", "outputs")
"""The options that `GPUDataset` takes too."""
_MAX_INT64 = 2**63 - 1
_NOT_WITH_ROWS = {
    "max_tokens": "a batch already has batch_size times row_length steps",
    "num_shapes": "rows already have one length",
    "sort_within_batch": "a batch's samples come in the order of its rows",
}


@dataclasses.dataclass(frozen=True, eq=False)
class Options:
    """A loader's own arguments, checked. `DataLoader` documents each of them, under the same name and default."""

    device: DeviceLike | None = None
    fields: declared.Fields | None = None
    names: Sequence[str] | None = None
    outputs: Outputs | None = None
    transform: Callable[[Any], Any] | Sequence[Callable[[Any], Any]] | None = None
    seed: int | None = None
    bucket_by: Any = None
    max_tokens: int | Mapping[Any, int] | None = None
    num_shapes: int | None = None
    sort_within_batch: str | int | None = None
    crop: Mapping[Any, int] | None = None
    reuse_buffers: bool = False
    row_length: int | None = None
    split_long: bool = False

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "Options":
        """Pick the options out of all of a loader's arguments."""
        return cls(**{field.name: arguments[field.name] for field in dataclasses.fields(cls)})

    def __post_init__(self) -> None:
        declared.check_fields(self.fields)
        if self.outputs is not None:
            check_outputs(self.outputs)
        for step in (step for step in self.transforms if not callable(step)):
            raise DataError(f"transform must be one callable from batch to batch, or a list of them; found {step!r}")
        for name in (name for name in ("reuse_buffers", "split_long") if type(getattr(self, name)) is not bool):
            raise DataError(f"{name} must be True or False; found {getattr(self, name)!r}")
        if self.crop is not None and not isinstance(self.crop, Mapping):
            raise DataError(f"crop must map fields to window lengths, as in {{'mel': 32}}; found {self.crop!r}")
        if self.sort_within_batch is not None and type(self.sort_within_batch) not in (str, int):
            raise DataError(f"sort_within_batch must be a field's name; found {self.sort_within_batch!r}")
        if isinstance(self.max_tokens, Mapping) and self.max_tokens:
            for key, budget in self.max_tokens.items():
                _check_count(f"max_tokens[{key!r}]", budget, _MAX_INT64)
        elif self.max_tokens is not None:
            _check_count("max_tokens", self.max_tokens, _MAX_INT64)
        for name in self.given(("num_shapes", "row_length")):
            _check_count(name, getattr(self, name), MAX_STEPS)
        for key, window in (self.crop or {}).items():
            _check_count(f"crop[{key!r}]", window, MAX_STEPS)
        if self.seed is not None and not is_whole(self.seed):
            raise DataError(f"seed must be an integer from 0 up; found {self.seed!r}")
        for name in self.given(tuple(_NOT_WITH_ROWS)) if self.row_length else ():
            raise DataError(f"row_length cannot be combined with {name}: {_NOT_WITH_ROWS[name]}. Drop one of the two.")
        if self.split_long and not self.row_length:
            raise DataError("split_long=True cuts samples that are longer than a row, so it needs a row_length")

    def check_batch_size(self, batch_size: Any) -> None:
        """Check the upper limit of `batch_size`. torch checks the rest."""
        if is_whole(batch_size) and batch_size:
            _check_count("batch_size", batch_size, MAX_STEPS if self.row_length else _MAX_INT64)

    def given(self, names: Sequence[str] | None = None) -> list[str]:
        """Return the names of the options that are not at their defaults, among `names` or among all."""
        return [name for name in names or vars(self) if getattr(self, name) is not getattr(Options, name)]

    @property
    def transforms(self) -> tuple[Any, ...]:
        return steps_of(self.transform)

    @property
    def by_length(self) -> bool:
        """Whether the loader batches by length."""
        return bool(self.given(("bucket_by", "max_tokens", "num_shapes", "row_length")))

    @property
    def is_seeded(self) -> bool:
        """Whether the loader has a seed, be it the user's or a default."""
        return self.seed is not None or self.by_length

    @property
    def budgets(self) -> int | dict[Any, int] | None:
        """`max_tokens`, with plain ints."""
        if isinstance(self.max_tokens, Mapping):
            return {key: int(budget) for key, budget in self.max_tokens.items()}
        return None if self.max_tokens is None else int(self.max_tokens)

    @property
    def windows(self) -> dict[Any, int]:
        """`crop`, with plain ints."""
        return {key: int(window) for key, window in (self.crop or {}).items()}


def _check_count(name: str, value: Any, most: int) -> None:
    if not (is_whole(value) and value):
        raise DataError(f"{name} must be a positive integer; found {value!r}")
    if int(value) > most:
        raise DataError(f"{name} must be at most {most:,}; found {value!r}")


def is_whole(value: Any) -> bool:
    """Tell whether `value` is an integer from 0 up, and not a bool."""
    return is_integral(value) and int(value) >= 0
