"""Reading a whole source into a `Store`: its tables go into one builder for each field."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from gpuloader import _text
from gpuloader._errors import BadSample, MemoryPlanError, naming_samples
from gpuloader._field import Field
from gpuloader._ingest import exhaustion
from gpuloader._ingest.builder import ColumnBuilder
from gpuloader._ingest.checks import schema_of
from gpuloader._ingest.columns import store_of
from gpuloader._ingest.rates import declared_rates, is_source, parts_of, rates_in_cells, with_time_last
from gpuloader._ingest.reader import Reader, no_room_for
from gpuloader._ingest.table import Table
from gpuloader._schema import declared
from gpuloader._schema.format import Format, renamed
from gpuloader._schema.outputs import Outputs
from gpuloader._schema.structure import Node
from gpuloader._storage.column import building
from gpuloader._storage.stored import Stored


@building()
def read(
    source: Any,
    fields: declared.Fields,
    *,
    names: Sequence[str] | None,
    outputs: Outputs | None,
    device: torch.device | None,
    num_workers: int,
    progress: bool | None,
    allow_random: bool,
    memory_limit: int | float,
    new_builder: Callable[[str, Field], ColumnBuilder] = ColumnBuilder,
) -> Stored:
    """Check every sample of `source`, and store each field on the host with a builder from `new_builder`.

    The options of any stored datasets in the source are kept, unless `fields` and `outputs` override them.
    """
    reader = Reader(source, names, num_workers, progress, refuse_random=not allow_random)
    rates = declared_rates(source)
    schemas = [store.schema for part in parts_of(source) if (store := store_of(part)) is not None and store.count]
    builders: dict[str, ColumnBuilder] = {}
    labels: list[object] = []
    stored = 0
    try:
        with reader.tables() as tables:
            for table in tables:
                if not labels:
                    structure = table.structure
                    alike = [
                        each
                        for old in schemas
                        if (each := renamed(old, structure)).fields.keys() == table.columns.keys()
                    ]
                    if alike:
                        _, fields, outputs = Format.common(alike, fields, outputs)
                    fields = with_time_last(declared.by_name(fields, structure), source)
                    builders = {name: new_builder(name, field) for name, field in fields.items()}
                labels += table.labels()
                with naming_samples(labels.__getitem__):
                    _append(table, builders, len(labels) - 1)
                stored = len(labels)
                del table  # One huge sample should not be held while the next is read.
    except (MemoryError, torch.cuda.OutOfMemoryError) as error:
        sizes = {name: builders.pop(name).nbytes for name in list(builders)}  # Dropped, to leave room to go on.
        raise _out_of_memory(sizes, stored, reader.count, error) from error
    if not labels:
        return Stored.of(schema_of(Node("", "mapping", container=dict), {}, {}, None, device), {}, 0)

    sequences = declared.sequences(fields) | rates.keys()
    sequences |= {name for part in parts_of(source) if is_source(part) for name in part._sequences}
    with naming_samples(labels.__getitem__):
        columns = {name: builders.pop(name).finish(is_sequence=name in sequences, infer=True) for name in fields}
        schema = schema_of(structure, fields, columns, outputs, device).at_rates(rates | rates_in_cells(columns))
    return Stored.of(schema, columns, len(labels), memory_limit)


def _append(table: Table, builders: dict[str, ColumnBuilder], last: int) -> None:
    """Store the table, which ends with sample `last`. Of several bad samples, raise `BadSample` for the first."""
    faults = []
    for name, pieces in table.columns.items():
        try:
            builders[name].append(pieces)
        except BadSample as bad:
            faults.append(bad)
        except (MemoryError, RuntimeError) as error:
            if exhaustion.explained(error) is None:
                raise
            raise no_room_for(table, last) from error
    if faults:
        raise min(faults, key=lambda bad: bad.index)


def _out_of_memory(sizes: dict[str, int], read: int, count: int | None, cause: Exception) -> MemoryPlanError:
    rows = [(name, f"{n:,}", f"{n * count // read:,}" if count and read else "?") for name, n in sizes.items()]
    lines = [f"memory ran out after reading {read:,}{f' of {count:,}' if count else ''} samples.", str(cause)]
    if read:
        lines.append(_text.table(("field", "bytes so far", "bytes needed, at that rate"), rows))
        lines.append(
            "Store a field narrower with Field(storage_dtype=torch.float16), or stream the dataset with "
            "DataLoader(dataset, fields=...)."
        )
    else:
        lines.append("Reading takes twice a sample's size. Split large samples into shorter ones, or free some memory.")
    return MemoryPlanError("\n".join(filter(None, lines)))
