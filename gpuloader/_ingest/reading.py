"""Reading a whole source into a `Store`: its chunks go into one builder for each field."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import ConcatDataset, Subset

from gpuloader._errors import MemoryPlanError, naming_samples, warn
from gpuloader._field import Field
from gpuloader._ingest import exhaustion, randomness, snapshot
from gpuloader._ingest.builder import ColumnBuilder
from gpuloader._ingest.checks import schema_of
from gpuloader._ingest.columns import StoreOf, no_store
from gpuloader._ingest.reader import Reader, no_room_for
from gpuloader._schema import casts, declared
from gpuloader._schema.outputs import Outputs
from gpuloader._schema.schema import common_rates
from gpuloader._schema.structure import Node
from gpuloader._storage.store import Store
from gpuloader._text import table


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
    store_of: StoreOf = no_store,
) -> Store:
    """Every sample of `source`, checked and stored on the host, each field by the builder that it is given."""
    reader = Reader(source, names, num_workers, progress, probe=not allow_random, borrow=True, store_of=store_of)
    losses = snapshot.Losses()
    builders: dict[str, ColumnBuilder] = {}
    labels: list[object] = []
    stored = 0
    try:
        with reader.chunks() as chunks:
            for chunk in chunks:
                if not labels:
                    structure, fields = chunk.structure, declared.by_name(fields, chunk.structure)
                    builders = {name: new_builder(name, field) for name, field in fields.items()}
                labels += chunk.labels
                losses.note(chunk)
                try:
                    with naming_samples(labels.__getitem__):
                        for name in builders:
                            builders[name].append(chunk.fields[name], len(chunk))
                except (MemoryError, RuntimeError) as error:
                    if exhaustion.explained(error) is None:
                        raise
                    raise no_room_for(chunk, len(labels) - 1) from error
                stored = len(labels)
                del chunk  # One huge sample should not be held while the next is read.
    except (MemoryError, torch.cuda.OutOfMemoryError) as error:
        sizes = {name: builders.pop(name).nbytes for name in list(builders)}  # Dropped, to leave room to go on.
        raise _out_of_memory(sizes, stored, reader.count, error) from error
    if not allow_random:
        snapshot.warn_of_epochs(source)
    if reader.drew_random_numbers and not allow_random:
        warn(f"Reading the source drew random numbers. {randomness.ADVICE}")
    if not labels:
        return Store(schema_of(Node("", "mapping", container=dict), {}, {}, None, device), {}, 0)

    rates = _sample_rates_in(source, store_of)
    sequences = declared.sequences(fields).union(*rates)
    clipped = {name: each.clipped for name, each in builders.items()}
    with naming_samples(labels.__getitem__):
        columns = {name: builders.pop(name).finish(is_sequence=name in sequences, infer=True) for name in fields}
        schema = schema_of(structure, fields, columns, outputs, device).at_rates(common_rates(rates))
    losses.warn()
    for name, count in clipped.items():
        casts.warn_of_clipping(name, count)
    schema.warn_of_labels_padded_with_a_class()
    return Store(schema, columns, len(labels), memory_limit)


def _sample_rates_in(source: Any, store_of: StoreOf) -> list[Mapping[str, int]]:
    """For each part of the source, the fields that `sources.read` decoded from recordings, with their rate."""
    if isinstance(source, Subset | ConcatDataset):
        parts = [source.dataset] if isinstance(source, Subset) else source.datasets
        return [rates for part in parts for rates in _sample_rates_in(part, store_of)]
    if type(source).__module__.startswith("gpuloader.sources"):
        return [dict.fromkeys(source._audio, source.sample_rate)]
    return [] if (store := store_of(source)) is None else [store.schema.sample_rates]


def _out_of_memory(sizes: dict[str, int], read: int, count: int | None, cause: Exception) -> MemoryPlanError:
    rows = [(name, f"{n:,}", f"{n * count // read:,}" if count and read else "?") for name, n in sizes.items()]
    lines = [f"memory ran out after reading {read:,}{f' of {count:,}' if count else ''} samples.", str(cause)]
    if read:
        lines.append(table(("field", "bytes so far", "bytes needed, at that rate"), rows))
        lines.append(
            "Store a field narrower with Field(storage_dtype=torch.float16), or stream the dataset with "
            "DataLoader(dataset, fields=...)."
        )
    else:
        lines.append("Reading takes twice a sample's size. Split large samples into shorter ones, or free some memory.")
    return MemoryPlanError("\n".join(filter(None, lines)))
