"""From a source to chunks of samples: in workers, with progress, and on guard against randomness."""

import contextlib
import os
import pickle
import sys
import traceback
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset
from tqdm.auto import tqdm

from gpuloader._errors import BadSample, DataError, naming_samples
from gpuloader._ingest import randomness
from gpuloader._ingest.chunk import Chunk
from gpuloader._schema import structure

CHUNK_BYTES = 4 << 20
CHUNK_SAMPLES = 4096
_PROBES = 8


class Reader(Dataset[bytes]):
    """One pass over a source, whose samples are all held to the structure of the first. Each worker has a copy."""

    def __init__(
        self,
        source: Any,
        names: Sequence[str] | None,
        num_workers: int = 0,
        progress: bool | None = None,
        probe: bool = False,
    ) -> None:
        if type(num_workers) is not int or num_workers < 0:
            raise ValueError(f"num_workers must be 0 or a positive integer; found {num_workers!r}")
        self.count = _count(source)
        in_memory = type(source) in (list, tuple)
        self._num_workers = 0 if in_memory else num_workers
        self._probe = probe and not in_memory
        self._source, self._names, self._progress = source, names, progress
        self._structure: structure.Node | None = None
        self._task_size = 1
        self.drew_random_numbers = False

    @contextlib.contextmanager
    def chunks(self) -> Iterator[Iterator[Chunk]]:
        """The chunks in order. Leaving the block stops the workers and puts the random state back."""
        with randomness.preserved(), contextlib.closing(self._with_progress()) as chunks:
            yield chunks

    def in_order(self, count: int) -> Iterator[Chunk]:
        """The first chunks of a map-style source, read in this process."""
        return self._chunks((index, self._read(index)) for index in range(count))

    def _with_progress(self) -> Generator[Chunk, None, None]:
        hidden = None if self._progress is None else not self._progress
        with tqdm(total=self.count, desc="Reading", unit=" samples", disable=hidden, leave=False) as bar:
            for chunk in self._from_workers() if self._num_workers and self.count else self._from_here():
                bar.update(len(chunk))
                yield chunk
                del chunk

    def _from_here(self) -> Iterator[Chunk]:
        before = randomness.state()
        if self.count is None:
            yield from self._chunks(self._iterate())
        elif self.count:
            if self._probe:
                self._read_twice(self.count)
            yield from self.in_order(self.count)
        self.drew_random_numbers = randomness.moved_since(before)

    def _from_workers(self) -> Iterator[Chunk]:
        # A generator of its own, on the CPU whatever torch's default device is.
        seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_())
        with torch.device("cpu"):
            generator, workers = torch.Generator().manual_seed(seed), self._num_workers
            answers = iter(DataLoader(self, None, sampler=self._tasks(), num_workers=workers, generator=generator))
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

    def __getitem__(self, task: range | int) -> bytes:
        """A worker's answer to a range of samples, or to a request to probe so many.

        It goes back as plain bytes, because each tensor sent from a worker costs a file descriptor.
        """
        before = randomness.state()
        result: list[Chunk] | DataError = []
        try:
            if isinstance(task, int):
                self._read_twice(task)
            else:
                if self._structure is None and task.start:
                    self._structure = structure.infer(self._read(0), self._names)
                result = list(self._chunks((index, self._read(index)) for index in task))
        except DataError as error:  # torch would bury its message under a traceback.
            result = error
        return pickle.dumps((result, randomness.moved_since(before)), pickle.HIGHEST_PROTOCOL)

    def _read_twice(self, count: int) -> None:
        """Read a few samples twice, and raise `DataError` if one comes back changed."""
        for index in np.unique(np.linspace(0, count - 1, _PROBES).astype(np.int64)).tolist():
            first, second = (next(self._chunks([(index, self._read(index))])) for _ in range(2))
            if (name := randomness.changed_field(first, second)) is not None:
                with naming_samples({index: first.labels[0]}.get):
                    raise BadSample(name, index, f"it changed when it was read again. {randomness.ADVICE}")

    def _chunks(self, samples: Iterable[tuple[int, Any]]) -> Iterator[Chunk]:
        chunk = None
        for index, sample in samples:
            if self._structure is None:
                self._structure = structure.infer(sample, self._names)
            if chunk is None:
                chunk = Chunk(self._structure)
            try:
                chunk.add(index, sample)
            except BadSample:
                with naming_samples({index: chunk.labels[-1]}.get):
                    raise
            del sample
            if chunk.nbytes >= CHUNK_BYTES or len(chunk) >= CHUNK_SAMPLES:
                yield chunk
                chunk = None
        if chunk is not None:
            yield chunk

    def _read(self, index: int) -> Any:
        try:
            return self._source[index]
        except StopIteration as error:  # Left alone, it would pass for the end of the data.
            raise RuntimeError(f"the source raised StopIteration for sample {index}") from error
        except Exception as error:
            _note_index(error, index)
            raise

    def _iterate(self) -> Iterator[tuple[int, Any]]:
        index = 0
        try:
            for sample in self._source:
                yield index, sample
                index += 1
        except Exception as error:
            _note_index(error, index)
            raise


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


def _note_index(error: Exception, index: int) -> None:
    """Add the index to an error of the source's, keeping its type and its traceback."""
    note = f"raised while gpuloader was reading sample {index} of the source"
    if sys.version_info >= (3, 11):
        error.add_note(note)
    else:
        cause = LookupError(note)
        cause.__cause__, cause.__context__ = error.__cause__, error.__context__
        error.__cause__ = cause
