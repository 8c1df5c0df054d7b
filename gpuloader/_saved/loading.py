"""Making a dataset of a mapped file, with the caller's options laid over the saved ones."""

from collections.abc import Sequence
from typing import Any

import torch

from gpuloader._errors import DataError, naming, naming_samples
from gpuloader._ingest.checks import schema_of
from gpuloader._ingest.converting import fitted
from gpuloader._ingest.rates import stored_rates
from gpuloader._ingest.table import labeller
from gpuloader._saved.file import Saved
from gpuloader._schema import declared
from gpuloader._schema.format import Format
from gpuloader._schema.outputs import Outputs
from gpuloader._schema.schema import Schema
from gpuloader._storage.column import Columns, verify
from gpuloader._storage.stored import Stored

_VERIFIED_AT_ONCE = 16 << 20
"""A dataset of up to so many bytes is verified when it is loaded, which takes a few milliseconds."""


def load(
    file: Saved,
    fields: declared.Fields,
    *,
    names: Sequence[str] | None,
    outputs: Outputs | None,
    device: torch.device | None,
    memory_limit: int | float,
) -> Stored:
    saved = file.description
    if file.nbytes <= _VERIFIED_AT_ONCE:
        verify(*file.columns.values())
    with naming(file.path), naming_samples(labeller(file.columns)):
        if names is not None and (saved.structure.kind != "tuple" or tuple(names) != saved.structure.keys):
            raise DataError(f"its fields were named when it was saved, as {list(saved.fields)}. Leave names out.")
        if not saved.samples:  # As for an empty source, there is nothing to match these to.
            fields, outputs = {}, None
        new = Format(saved.structure, saved.fields, saved.outputs).overridden(fields, outputs, saved.arrays)
        columns = fitted(file.columns, new.fields, saved.samples)
        schema = schema_of(new.structure, new.fields, columns, new.outputs, device)
    schema = schema.at_rates(stored_rates(saved.sample_rates, columns))
    return Stored.of(schema, columns, saved.samples, memory_limit, file.origin, shard=file.shard)


def mapped_again(file: Saved, identity: Any, schema: Schema) -> Columns:
    """Return the columns of a dataset that was loaded from this file before, maybe in another process."""
    with naming(file.path), naming_samples(labeller(file.columns)):
        if file.origin[1] != identity:
            raise DataError("it was replaced after this dataset was loaded from it. Load it again.")
        return fitted(file.columns, schema.fields, file.description.samples)
