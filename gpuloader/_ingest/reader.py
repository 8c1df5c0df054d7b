"""From a source to chunks of samples: in workers, with progress, and on guard against randomness."""

import contextlib
import itertools
import os
import pickle
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset
from tqdm.auto import tqdm

from gpuloader._errors import BadSample, DataError, naming_samples
from gpuloader._ingest import columns, exhaustion, randomness, workers
from gpuloader._ingest.block import BadRow, Block
from gpuloader._ingest.chunk import NEVER, Chunk, UnexpectedContainer, label_in
from gpuloader._ingest.exhaustion import NoRoom
from gpuloader._schema import structure
from gpuloader._text import counted

CHUNK_BYTES = 4 << 20
CHUNK_SAMPLES = 4096
_PROBES = 8


class Reader(Dataset[bytes]):
    """One pass over a source, whose samples are all held to the structure of the first. Each worker has a copy.

    With `probe`, a source that changes its samples or draws random numbers is refused.
    With `borrow`, large arrays are not copied into their chunks, so each chunk must be used up before the next.
    A source that has columns gives the same chunks, without a look at each sample.
    """

    def __init__(
        self,
        source: Any,
        names: Sequence[str] | None,
        num_workers: int = 0,
        progress: bool | None = None,
        probe: bool = False,
        borrow: bool = False,
        store_of: columns.StoreOf = columns.no_store,
    ) -> None:
        if type(num_workers) is not int or num_workers < 0:
            raise ValueError(f"num_workers must be 0 or a positive integer; found {num_workers!r}")
        source = columns.as_rows(source)
        self.count = _count(source)
        in_memory = type(source) in (list, tuple)
        self._num_workers = 0 if in_memory else num_workers
        self._probe = probe and not in_memory
        self._source, self._names, self._progress = source, names, progress
        self._structure: structure.Node | None = None
        self._none_at_first: set[str] = set()
        self._first_label: object = None
        self._borrow, self._store_of = borrow, store_of
        self._task_size = 1
        self._refuses_random = probe

    @contextlib.contextmanager
    def chunks(self) -> Iterator[Iterator[Chunk]]:
        """The chunks in order. Leaving the block stops the workers and puts the random state back."""
        with randomness.preserved(), contextlib.closing(self._with_progress()) as chunks:
            yield chunks

    def in_order(self, count: int) -> Iterator[Chunk]:
        """The first chunks of a map-style source, read in this process."""
        return self._chunks(((index, self._read(index)) for index in range(count)), self._borrow)

    def _with_progress(self) -> Generator[Chunk, None, None]:
        hidden = None if self._progress is None else not self._progress
        with tqdm(total=self.count, desc="Reading", unit=" samples", disable=hidden, leave=False) as bar:
            for chunk in self._from_anywhere():
                bar.update(len(chunk))
                yield chunk
                del chunk

    def _from_anywhere(self) -> Iterator[Chunk]:
        blocks = self._blocks() if self.count else None
        if blocks is not None and self._num_workers:  # Workers are only worth starting for what is read as rows.
            first = next(blocks)
            blocks = None if first.reads_rows else itertools.chain([first], blocks)
        return self._from_workers() if self._num_workers and self.count and blocks is None else self._from_here(blocks)

    def _from_here(self, blocks: Iterator[Block] | None) -> Iterator[Chunk]:
        before, chunks = randomness.state(), iter(list[Chunk]())
        if self.count is None:
            chunks = self._chunks(_checking_leading_nones(self._iterate()), self._borrow)
        elif self.count:
            if self._probe:
                self._read_twice(self.count)
            chunks = self.in_order(self.count) if blocks is None else self._from_blocks(blocks)
        for chunk in chunks:
            self._refuse_draws(randomness.moved_since(before))
            yield chunk
            del chunk
        self._refuse_draws(randomness.moved_since(before))

    def _refuse_draws(self, were_made: bool) -> None:
        if were_made and self._refuses_random:
            raise DataError(
                f"reading the source drew random numbers. {randomness.ADVICE} "
                "A loop over a DataLoader draws a seed even if it does not shuffle; if that is the only draw, give "
                "that loader generator=torch.Generator()."
            )

    def _blocks(self) -> Iterator[Block] | None:
        def blocks(read: Callable[[structure.Node], Iterator[Block]]) -> Iterator[Block]:
            tree, index = self._structure or self._learn_structure(self._read(0)), 0
            try:
                for block in read(tree):
                    index += block.count
                    yield block
                    del block
            except Exception as error:
                _blame(error, index)
                raise

        read = columns.blocks_of(self._source, self._store_of)
        return None if read is None else blocks(read)

    def _from_blocks(self, blocks: Iterator[Block]) -> Iterator[Chunk]:
        chunk, index = None, 0
        for block in blocks:
            assert self._structure is not None
            first = index
            while index < first + block.count:
                if chunk is None:
                    chunk = Chunk(self._structure, CHUNK_BYTES if self._borrow else NEVER)
                if block.columns is None:
                    self._add(chunk, index, self._read(index))
                    index += 1
                else:
                    index += self._fill(chunk, block, index - first, index)
                if _is_full(chunk):
                    yield chunk
                    chunk = None
            del block
        if chunk is not None:
            yield chunk

    def _fill(self, chunk: Chunk, block: Block, start: int, index: int) -> int:
        try:
            return block.fill(chunk, start, index, (CHUNK_SAMPLES, CHUNK_BYTES))
        except BadRow as bad:
            index, error = bad.index, bad.error
        self._add(chunk, index, self._read(index))
        _blame(error, index)  # It did not fail a second time.
        raise error

    def _from_workers(self) -> Iterator[Chunk]:
        received = 0
        with contextlib.closing(workers.answers(self, self._tasks(), self._num_workers)) as answers:
            while received != self.count:
                try:
                    chunks, moved = pickle.loads(next(answers))
                except MemoryError as error:
                    raise NoRoom(f"sample {received}: there is no memory to receive it from its worker.") from error
                if isinstance(chunks, Exception):
                    raise chunks
                self._refuse_draws(moved)
                received += sum(map(len, chunks))
                while chunks:
                    fitting = CHUNK_BYTES * len(chunks[0]) // max(chunks[0].nbytes, 1)
                    self._task_size = max(1, min(fitting, 4 * self._task_size, CHUNK_SAMPLES))
                    yield chunks.pop(0)
            next(answers, None)  # torch now lets its workers finish, where closing would cut them short.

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
        result: list[Chunk] | DataError | NoRoom = []
        try:
            if isinstance(task, int):
                self._read_twice(task)
            else:
                if self._structure is None and task.start:
                    self._learn_structure(self._read(0))
                result = list(self._chunks((index, self._read(index)) for index in task))
        except (DataError, NoRoom) as error:  # torch would bury its message under a traceback.
            result = error
        try:
            return pickle.dumps((result, randomness.moved_since(before)), pickle.HIGHEST_PROTOCOL)
        except MemoryError:
            assert isinstance(task, range)
            assert isinstance(result, list)
            return pickle.dumps((no_room_for(result[-1], task.stop - 1), False))

    def _read_twice(self, count: int) -> None:
        """Read a few samples twice, and raise `DataError` if one comes back changed."""

        def chunk_of(index: int, borrow: bool) -> Chunk:
            return next(self._chunks(((at, self._read(at)) for at in [index]), borrow))

        for index in np.unique(np.linspace(0, count - 1, _PROBES).astype(np.int64)).tolist():
            first = chunk_of(index, borrow=False)
            if (name := randomness.changed_field(first, chunk_of(index, borrow=True))) is not None:
                with naming_samples({index: first.labels[0]}.get):
                    raise BadSample(name, index, f"it changed when it was read again. {randomness.ADVICE}")
            del first

    def _chunks(self, samples: Iterable[tuple[int, Any]], borrow: bool = False) -> Iterator[Chunk]:
        chunk = None
        for index, sample in samples:
            if chunk is None:
                # An array that is large enough to be borrowed also fills the chunk, so no sample is read after it.
                chunk = Chunk(self._structure or self._learn_structure(sample), CHUNK_BYTES if borrow else NEVER)
            self._add(chunk, index, sample)
            del sample
            if _is_full(chunk):
                yield chunk
                chunk = None
        if chunk is not None:
            yield chunk

    def _add(self, chunk: Chunk, index: int, sample: Any) -> None:
        try:
            chunk.add(index, sample)
        except BadSample as bad:
            if isinstance(bad.__cause__, UnexpectedContainer) and bad.field in self._none_at_first:
                problem = f"found None, but sample {index} has arrays there. {structure.NONE_ADVICE}"
                with naming_samples(lambda _: self._first_label):
                    raise BadSample(bad.field, 0, problem) from None
            with naming_samples({index: chunk.labels[-1]}.get):
                raise
        except MemoryError as error:
            raise _no_room_for_sample(index, sample, chunk.structure) from error

    def _learn_structure(self, first: Any) -> structure.Node:
        if first is None and self.count:
            _refuse_leading_nones((index, self._read(index)) for index in range(1, self.count))
        self._structure = found = structure.infer(first, self._names)
        values = zip(found.leaf_names(), found.flatten(first, 0, []), strict=True)
        self._none_at_first = {name for name, value in values if value is None}
        self._first_label = label_in(first) if self._none_at_first else None
        return found

    def _read(self, index: int) -> Any:
        try:
            return self._source[index]
        except StopIteration as error:  # Left alone, it would pass for the end of the data.
            raise RuntimeError(f"the source raised StopIteration for sample {index}") from error
        except Exception as error:
            _blame(error, index)
            raise

    def _iterate(self) -> Iterator[tuple[int, Any]]:
        index = 0
        try:
            for sample in self._source:
                yield index, sample
                del sample
                index += 1
        except Exception as error:
            _blame(error, index)
            raise


def _is_full(chunk: Chunk) -> bool:
    return chunk.nbytes >= CHUNK_BYTES or len(chunk) >= CHUNK_SAMPLES


def _refuse_leading_nones(samples: Iterable[tuple[int, Any]]) -> None:
    """None says nothing of the structure, so it is to blame if the first other sample has one."""
    index, sample = next(((index, sample) for index, sample in samples if sample is not None), (0, None))
    if index and structure.infer(sample).kind != "leaf":
        others = "" if index == 1 else f" So is every sample up to {index - 1}."
        raise DataError(
            f"sample 0: it is None, but sample {index} is a {type(sample).__name__}.{others} {structure.NONE_ADVICE}"
        )


def _checking_leading_nones(samples: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
    """The same samples, for a source that can be read only once. Nones are held back until they can be judged."""
    nones, first = 0, []
    for index, sample in samples:
        if sample is not None:
            first.append((index, sample))
            del sample
            break
        nones += 1
    _refuse_leading_nones(first)
    yield from ((index, None) for index in range(nones))
    if first:
        yield first.pop()
    yield from samples


def no_room_for(chunk: Chunk, last: int) -> NoRoom:
    """The error for a chunk that was read, but cannot be kept. `last` is the index of its last sample."""
    earlier = "" if len(chunk) == 1 else f" and those of the {counted(len(chunk) - 1, 'sample')} before it"
    return NoRoom(
        f"{_sample(last, chunk.labels[-1])}: there is no memory for its arrays{earlier}, {chunk.nbytes:,} bytes."
    )


def _no_room_for_sample(index: int, sample: Any, tree: structure.Node) -> NoRoom:
    values = tree.flatten(sample, index, [])
    nbytes = sum(value.nbytes for value in values if isinstance(value, torch.Tensor | np.ndarray))
    size = f", {nbytes:,} bytes" if nbytes else ""
    return NoRoom(f"{_sample(index, label_in(sample))}: there is no memory for its arrays{size}.")


def _sample(index: int, label: object) -> str:
    return f"sample {index}" if label is None else f"sample {index} ({label})"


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


def _blame(error: Exception, index: int) -> None:
    """Add the index to an error of the source's, keeping its type and its traceback. For want of memory, raise."""
    if (cause := exhaustion.explained(error)) is not None:
        raise NoRoom(f"sample {index}: {cause}") from error
    add_note(error, f"raised while gpuloader was reading sample {index} of the source")


def add_note(error: Exception, note: str) -> None:
    """Have it shown with the traceback."""
    if sys.version_info >= (3, 11):
        error.add_note(note)
    else:
        cause = LookupError(note)
        cause.__cause__, cause.__context__ = error.__cause__, error.__context__
        error.__cause__ = cause
