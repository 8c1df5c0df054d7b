"""Reading a whole source into a `Store`: in workers, with progress, and on guard against randomness."""

import contextlib
import os
import pickle
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset
from tqdm.auto import tqdm

from gpuloader._errors import DataError, MemoryPlanError, naming_samples, warn
from gpuloader._ingest import randomness
from gpuloader._ingest.buffer import Buffer
from gpuloader._ingest.checks import schema_of
from gpuloader._ingest.chunk import Chunk
from gpuloader._ingest.ingest import Ingest
from gpuloader._ingest.reader import CHUNK_BYTES, CHUNK_SAMPLES, Reader
from gpuloader._schema.declared import Fields
from gpuloader._schema.structure import Node
from gpuloader._storage.store import Store
from gpuloader._text import table


def read(
    source: Any,
    fields: Fields,
    *,
    names: Sequence[str] | None,
    outputs: Sequence[Any] | None,
    device: torch.device | None,
    num_workers: int,
    progress: bool | None,
    allow_random: bool,
    memory_limit: int | float,
    new_buffer: Callable[[str], Buffer] = lambda name: Buffer(),
) -> Store:
    """Every sample of `source`, checked and stored on the host, each field in the buffer that it is given."""
    reading = Reading(source, names, num_workers, progress, probe=not allow_random)
    ingest = None
    try:
        with reading.chunks() as chunks:
            for chunk in chunks:
                if ingest is None:
                    ingest = Ingest(chunk.structure, fields, new_buffer)
                ingest.append(chunk)
                del chunk  # One huge sample should not be held while the next is read.
    except (MemoryError, torch.cuda.OutOfMemoryError) as error:
        raise _out_of_memory(ingest, reading.count) from error
    if reading.drew_random_numbers and not allow_random:
        warn(f"Reading the source drew random numbers. {randomness.ADVICE}")
    if ingest is None:
        return Store(schema_of(Node("", "mapping", container=dict), {}, {}, None, device), {}, 0)

    columns = ingest.finish()
    with naming_samples(ingest.labels.__getitem__):
        schema = schema_of(ingest.structure, ingest.fields, columns, outputs, device)
    schema.warn_of_labels_padded_with_a_class()
    return Store(schema, columns, len(ingest), memory_limit)


def _out_of_memory(ingest: Ingest | None, count: int | None) -> MemoryPlanError:
    """The error for a read that ran out of memory. What was read is dropped, so that there is room to go on."""
    read, sizes = (0, {}) if ingest is None else (len(ingest), ingest.abandon())
    rows = [(name, f"{n:,}", f"{n * count // read:,}" if count and read else "?") for name, n in sizes.items()]
    return MemoryPlanError(
        f"memory ran out after reading {read:,}{f' of {count:,}' if count else ''} samples.\n"
        f"{table(('field', 'bytes so far', 'bytes needed, at that rate'), rows)}\n"
        "Store a field narrower with Field(storage_dtype=torch.float16), or stream the dataset with "
        "DataLoader(dataset, fields=...)."
    )


class Reading:
    """One pass over a source."""

    def __init__(
        self,
        source: Any,
        names: Sequence[str] | None,
        num_workers: int,
        progress: bool | None,
        *,
        probe: bool,
    ) -> None:
        if type(num_workers) is not int or num_workers < 0:
            raise ValueError(f"num_workers must be 0 or a positive integer; found {num_workers!r}")
        self.count = _count(source)
        in_memory = type(source) in (list, tuple)
        self._num_workers = 0 if in_memory else num_workers
        self._probe = probe and not in_memory
        self._progress = progress
        self._reader = Reader(source, names)
        self._task_size = 1
        self.drew_random_numbers = False

    @contextlib.contextmanager
    def chunks(self) -> Iterator[Iterator[Chunk]]:
        """The chunks in order. Leaving the block stops the workers and puts the random state back."""
        with randomness.preserved(), contextlib.closing(self._with_progress()) as chunks:
            yield chunks

    def _with_progress(self) -> Generator[Chunk, None, None]:
        hidden = None if self._progress is None else not self._progress
        with tqdm(total=self.count, desc="Reading", unit=" samples", disable=hidden, leave=False) as bar:
            for chunk in self._from_workers() if self._num_workers and self.count else self._from_here():
                bar.update(len(chunk))
                yield chunk
                del chunk

    def _from_here(self) -> Iterator[Chunk]:
        state = randomness.RandomState()
        if self.count is None:
            yield from self._reader.until_exhausted()
        elif self.count:
            if self._probe:
                self._reader.probe(self.count)
            yield from self._reader.in_order(self.count)
        self.drew_random_numbers = state.moved()

    def _from_workers(self) -> Iterator[Chunk]:
        # A generator of its own, on the CPU whatever torch's default device is.
        seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_())
        with torch.device("cpu"):
            answers = iter(
                DataLoader(
                    self._reader,
                    batch_size=None,
                    sampler=self._tasks(),
                    num_workers=self._num_workers,
                    generator=torch.Generator().manual_seed(seed),
                )
            )
        try:
            for answer in answers:
                chunks, moved = pickle.loads(answer)
                if isinstance(chunks, DataError):
                    raise chunks
                self.drew_random_numbers |= moved
                for chunk in chunks:
                    fitting = CHUNK_BYTES * len(chunk) // max(chunk.nbytes, 1)
                    self._task_size = max(1, min(fitting, 4 * self._task_size, CHUNK_SAMPLES))
                    yield chunk
        except BaseException as error:
            # The workers stop when their iterator is dropped, which a traceback would put off.
            traceback.clear_frames(error.__traceback__)
            del answers
            raise

    def _tasks(self) -> Iterator[range | int]:
        """Tasks start at one sample and grow to a chunk's worth as the samples' size becomes known."""
        assert self.count is not None
        if self._probe:
            yield self.count
        start, share = 0, -(-self.count // (4 * self._num_workers))
        while start < self.count:
            stop = min(start + min(self._task_size, share), self.count)
            yield range(start, stop)
            start = stop


def _count(source: Any) -> int | None:
    """The length of a map-style source, or None for one that must be iterated."""
    if isinstance(source, str | bytes | os.PathLike):
        raise DataError(
            f"the source must hold samples, but {source!r} is a name; load its samples first, with "
            "gpuloader.sources.read(path), or open a saved dataset with GPUDataset.load(path)"
        )
    if isinstance(source, Mapping):
        raise DataError(
            "the source must hold samples, but it is a mapping. Pass a list of mappings, one for each sample, "
            "or use GPUDataset.from_padded for a dict of stacked arrays."
        )
    if not isinstance(source, IterableDataset) and isinstance(source, Sized) and hasattr(source, "__getitem__"):
        return len(source)
    if isinstance(source, Iterable):
        return None
    raise DataError(
        f"the source must be a Dataset with __len__ and __getitem__, a sequence or an iterable; "
        f"found a {type(source).__name__}"
    )
