"""What a loader asks of each batch beyond the dataset's own options."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from gpuloader._errors import DataError
from gpuloader._field import MAX_STEPS, leader_of
from gpuloader._schema import declared, twins
from gpuloader._schema.outputs import with_geometries
from gpuloader._schema.schema import Schema
from gpuloader._types import Ints


@dataclasses.dataclass(frozen=True)
class Shapes:
    """The few combinations of padded lengths that batches may have, smallest first."""

    field: Any
    """The field whose longest sample picks the combination."""
    sizes: Mapping[Any, Ints]
    """For `field` and others, the padded sizes as `[combinations, ragged axes]`."""

    def sizes_for(self, longest: int) -> dict[Any, list[int]]:
        boundaries = self.sizes[self.field][:, 0]
        choice = int(boundaries.searchsorted(longest))
        if choice == len(boundaries):
            raise DataError(
                f"field {self.field!r} has a sample of length {longest}, but num_shapes was planned for lengths "
                f"up to {boundaries[-1]}; give bucket_by every sample's true length"
            )
        return {name: sizes[choice].tolist() for name, sizes in self.sizes.items()}


@dataclasses.dataclass(frozen=True)
class Rows:
    """How samples lie end to end in rows. They come in the order given, and one that does not fit begins a new row."""

    field: str
    length: int
    most_sequences: int
    """The most sequences in any batch, counting each row's padding as one."""
    count: int | None = None
    """The number of rows that every batch is to have, even should its samples fill fewer."""
    most_rows: int = MAX_STEPS

    def check(self, width: int, rows: int, sequences: int) -> None:
        """Refuse a batch that has longer rows, more rows or more sequences than any planned batch has."""
        if width != self.length:
            problem = f"field {self.field!r} has a sample of length {width}, which exceeds row_length={self.length}"
        elif sequences > self.most_sequences:
            problem = f"a batch has {sequences} sequences, but row_length planned for at most {self.most_sequences}"
        elif rows > self.most_rows:
            problem = f"a batch fills {rows} rows, which exceeds batch_size={self.most_rows}"
        else:
            return
        raise DataError(
            f"{problem}. Let the loader's own batch sampler make the batches, and if the dataset is streamed, give "
            "bucket_by every sample's true length."
        )


@dataclasses.dataclass(frozen=True)
class Shaping:
    crop: Mapping[Any, int] = dataclasses.field(default_factory=dict)
    sort_by: Any = None
    shapes: Shapes | None = None
    budget: tuple[tuple[Any, ...], int] | None = None
    """Some fields, of which one must keep to `max_tokens`. A batch can fail that only if the user gave the lengths."""
    rows: Rows | None = None
    shared_windows: tuple[tuple[str, str], ...] = ()
    """Each cropped field that takes the window of its twin, with that twin. Set by `resolved`."""
    places: Mapping[Any, float] = dataclasses.field(default_factory=dict)
    """For each crop that is not random, how far into a sample's spare steps its window begins, from 0 to below 1."""

    def resolved(self, schema: Schema) -> "Shaping":
        """Return the shaping keyed by fields' names. Refuse a field that does not exist, or cannot be shaped so."""

        def name(key: Any) -> str:
            return declared.leaf_named(key, schema.structure)

        crop = {sequence_named(key, schema, "crop"): window for key, window in self.crop.items()}
        check_cropped(crop, schema.fields)
        shapes = self.shapes
        return Shaping(
            crop,
            None if self.sort_by is None else sequence_named(self.sort_by, schema, "sort_within_batch"),
            shapes and Shapes(name(shapes.field), {name(key): sizes for key, sizes in shapes.sizes.items()}),
            self.budget and (tuple(map(name, self.budget[0])), self.budget[1]),
            self.rows,
            twins.shared_windows(schema.twins, crop),
            {name(key): place for key, place in self.places.items()},
        )

    @functools.cached_property
    def look(self) -> tuple[Any, ...]:
        """All that `applied_to` depends on."""
        return self.rows and (self.rows.field, self.rows.length), tuple(self.crop), self.shapes is not None

    def applied_to(self, schema: Schema) -> Schema:
        """Return the schema of batches that have this shaping."""
        if self.rows is not None:
            schema = schema.in_rows(self.rows.field, self.rows.length)
        few = self.crop if self.shapes is None else schema.specs
        tree = with_geometries(schema.tree, lambda geometry: geometry._replace(few_widths=geometry.leader in few))
        return dataclasses.replace(schema, tree=tree)

    def check_budget(self, count: int, widths: Mapping[str, int]) -> None:
        names, max_tokens = self.budget or ((), 0)
        if names and all(name in widths and count * widths[name] > max_tokens for name in names):
            padded = " and ".join(f"{name!r} is padded to {widths[name]}" for name in names)
            raise DataError(
                f"in a batch of {count}, {padded}, which exceeds max_tokens={max_tokens}; "
                "give bucket_by every sample's true length"
            )


UNSHAPED = Shaping()


def check_cropped(crop: Mapping[Any, int], fields: declared.Fields) -> None:
    """Refuse to crop a field that is aligned with another."""
    for cropped in (key for key in crop if key in fields):
        if (leader := leader_of(fields[cropped])) is not None:
            raise DataError(f"crop names {cropped!r}, which follows the crop of {leader!r}; crop that field instead")


def sequence_named(key: Any, schema: Schema, option: str) -> str:
    """Return the name of the field that `option` refers to by `key`. It must have one ragged axis."""
    name = declared.leaf_named(key, schema.structure)
    if name not in schema.specs or len(schema.specs[name].axes) != 1:
        raise DataError(
            f"{option} names {name!r}, which is not a sequence with one ragged axis. "
            f"If it should be, pass fields={{{name!r}: Field(axis=...)}} to GPUDataset, or to a loader that streams."
        )
    return name
