"""`Reader`: one pass over a source as tables, by columns, by samples or in workers, on guard against randomness."""

import contextlib
import os
import pickle
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset
from tqdm.auto import tqdm

from gpuloader._errors import BadSample, DataError, add_note, naming_samples, sample_named
from gpuloader._ingest import columns, exhaustion, randomness, table, workers
from gpuloader._ingest.cells import ByRows, Tables
from gpuloader._ingest.exhaustion import NoRoom
from gpuloader._ingest.table import Table, TableCollector, UnexpectedContainer, label_in
from gpuloader._schema import structure
from gpuloader._text import counted

_PROBES = 8


class Reader(Dataset[bytes]):
    """Reads a source once, and holds every sample to the structure of the first. Each worker has a copy.

    A table may hold the source's own memory, so each must be used up before the next is asked for.
    With `refuse_random`, a source that changes its samples, draws random numbers or has epochs is a `DataError`.
    """

    def __init__(
        self,
        source: Any,
        names: Sequence[str] | None,
        num_workers: int = 0,
        progress: bool | None = None,
        refuse_random: bool = False,
    ) -> None:
        if type(num_workers) is not int or num_workers < 0:
            raise ValueError(f"num_workers must be 0 or a positive integer; found {num_workers!r}")
        self._source = columns.as_rows(source)
        self.count = _count(self._source)
        if refuse_random:
            randomness.refuse_epochs(source)
        in_memory = type(source) in (list, tuple)
        self._num_workers = 0 if in_memory else num_workers
        self._refuse_random, self._probe = refuse_random, refuse_random and not in_memory
        self._names, self._progress = names, progress
        self._structure: structure.Node | None = None
        self._none_at_first: dict[str, object] = {}
        """The fields that are None in the first sample, each with that sample's label."""
        self._task_size = 1

    @contextlib.contextmanager
    def tables(self) -> Iterator[Iterator[Table]]:
        """Give the tables in order. Leaving the block stops the workers and puts the random state back."""
        with randomness.preserved(), contextlib.closing(self._watched()) as tables:
            yield tables

    def _watched(self) -> Generator[Table, None, None]:
        before, hidden = randomness.state(), None if self._progress is None else not self._progress
        with tqdm(total=self.count, desc="Reading", unit=" samples", disable=hidden, leave=False) as bar:
            iterated = self._collected(_checking_leading_nones(self._iterate()))
            for each in iterated if self.count is None else self._indexed(self.count):
                self._check_draws(before)
                bar.update(each.count)
                yield each
                del each  # Here and below: one huge sample should not be held while the next is read.
        self._check_draws(before)

    def _indexed(self, count: int) -> Iterator[Table]:
        """Yield the tables of a map-style source: from its columns where it has them, and else from its samples."""
        parts: Tables = iter([ByRows(count)])
        if count and (read := columns.reader_of(self._source, decodes=not self._num_workers)):
            parts = read(np.arange(count, dtype=np.int64), self._learn_structure(self._read(0)))
        index = 0
        while index < count:
            try:
                part = next(parts)
            except Exception as error:
                _blame(error, index)
                raise
            if not index and isinstance(part, ByRows) and self._num_workers:  # Columns are quicker than workers.
                yield from self._from_workers(count)
                return
            if not index and self._probe:
                self._read_twice(count)
            if isinstance(part, ByRows):
                yield from self._collected(self._fetch(range(index, index + part.count)))
            else:
                yield part
            index += part.count
            del part

    def _check_draws(self, before: tuple[Any, ...]) -> None:
        if self._refuse_random and randomness.state() != before:
            raise DataError(
                f"reading the source drew random numbers. {randomness.ADVICE} "
                "A loop over a DataLoader draws a seed even if it does not shuffle; if that is the only draw, give "
                "that loader generator=torch.Generator()."
            )

    def _from_workers(self, count: int) -> Iterator[Table]:
        received = 0
        with contextlib.closing(workers.answers(self, self._tasks(count), self._num_workers)) as answers:
            while received != count:
                try:
                    answer = next(answers)
                except MemoryError as error:
                    raise NoRoom(f"sample {received}: there is no memory to receive it from its worker.") from error
                if answer and isinstance(answer[-1], Exception):
                    yield from answer[:-1]
                    raise answer[-1]
                while answer:
                    received += answer[0].count
                    fitting = table.MAX_BYTES * answer[0].count // max(answer[0].nbytes, 1)
                    self._task_size = max(1, min(fitting, 4 * self._task_size, table.MAX_SAMPLES))
                    yield answer.pop(0)
            next(answers, None)  # torch now lets its workers finish, where closing would cut them short.

    def _tasks(self, count: int) -> Iterator[range | int]:
        """Yield the workers' tasks, which start at one sample and grow to a table as the samples' size gets known."""
        if self._probe:
            yield count
        start, most = 0, -(-count // (4 * self._num_workers))
        while start < count:
            stop = min(start + min(self._task_size, most), count)
            yield range(start, stop)
            start = stop

    def __getitem__(self, task: range | int) -> bytes:
        """In a worker, read a range of samples, or probe a source of that many. Return the pickled tables.

        A refusal comes last in their list, since torch would bury its message under a traceback.
        """
        before = randomness.state()
        answer: list[Any] = []
        try:
            if isinstance(task, int):
                self._read_twice(task)
            else:
                if self._structure is None and task.start:
                    self._learn_structure(self._read(0))
                answer.extend(self._collected(self._fetch(task), borrow=False))
            self._check_draws(before)
        except (DataError, NoRoom) as error:
            answer.append(error)
        try:
            return pickle.dumps(answer, pickle.HIGHEST_PROTOCOL)
        except MemoryError:
            assert isinstance(task, range)
            last = answer[-1]
            return pickle.dumps([no_room_for(last, task.stop - 1) if isinstance(last, Table) else last])

    def _read_twice(self, count: int) -> None:
        """Read a few samples twice, and raise `DataError` if one comes back changed."""

        def digests(index: int, borrow: bool) -> tuple[dict[str, Any], object]:
            (one,) = self._collected(self._fetch([index]), borrow)
            return {name: randomness.digest(piece) for name, (piece,) in one.columns.items()}, one.labels()[0]

        for index in np.unique(np.linspace(0, count - 1, _PROBES).astype(np.int64)).tolist():
            # The first reading is copied, so that a sample that can never fit is refused before it is summed.
            (first, label), (second, _) = digests(index, borrow=False), digests(index, borrow=True)
            for name in (name for name in first if first[name] != second[name]):
                with naming_samples({index: label}.get):
                    raise BadSample(name, index, f"it changed when it was read again. {randomness.ADVICE}")

    def _collected(self, samples: Iterable[tuple[int, Any]], borrow: bool = True) -> Iterator[Table]:
        """Yield numbered samples as tables. A borrowed array fills its table, so no sample is read after it."""
        collector = None
        for index, sample in samples:
            collector = collector or TableCollector(self._structure or self._learn_structure(sample), borrow)
            try:
                collector.add(index, sample)
            except BadSample as bad:
                yield collector.table()  # An earlier sample may have a fault too, and the first is the one to name.
                self._refuse(bad, sample)
            except MemoryError as error:
                raise _no_room_for_sample(index, sample, self._structure) from error
            del sample
            if collector.is_full:
                yield collector.table()
                collector = None
        if collector is not None:
            yield collector.table()

    def _refuse(self, bad: BadSample, sample: Any) -> None:
        label = label_in(sample)
        if isinstance(bad.__cause__, UnexpectedContainer) and bad.field in self._none_at_first:
            problem = f"found None, but sample {bad.index} has arrays there. {structure.NONE_ADVICE}"
            bad, label = BadSample(bad.field, 0, problem), self._none_at_first[bad.field]
        with naming_samples(lambda _: label):
            raise bad

    def _learn_structure(self, first: Any) -> structure.Node:
        if first is None and self.count:
            next(_checking_leading_nones(self._fetch(range(self.count))))
        self._structure = found = structure.infer(first, self._names)
        values = zip(found.leaf_names(), found.flatten(first, 0, []), strict=True)
        self._none_at_first = {name: label_in(first) for name, value in values if value is None}
        return found

    def _fetch(self, indices: Iterable[int]) -> Iterator[tuple[int, Any]]:
        return ((index, self._read(index)) for index in indices)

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


def _checking_leading_nones(samples: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
    """Yield the numbered samples. None tells no structure, so it is refused if the first other sample has one."""
    nones = 0
    while (found := next(samples, None)) is not None and found[1] is None:
        nones += 1
    if nones and found and structure.infer(found[1]).kind != "leaf":
        others = "" if nones == 1 else f" So is every sample up to {nones - 1}."
        problem = f"sample 0: it is None, but sample {nones} is a {type(found[1]).__name__}."
        raise DataError(f"{problem}{others} {structure.NONE_ADVICE}")
    yield from ((index, None) for index in range(nones))
    if found:
        yield found
        del found
        yield from samples


def no_room_for(read: Table, last: int) -> NoRoom:
    """Return the error for a table that was read, but cannot be kept. `last` is the index of its last sample."""
    earlier = "" if read.count == 1 else f" and those of the {counted(read.count - 1, 'sample')} before it"
    where = sample_named(last, read.labels()[-1])
    return NoRoom(f"{where}: there is no memory for its arrays{earlier}, {read.nbytes:,} bytes.")


def _no_room_for_sample(index: int, sample: Any, tree: Any) -> NoRoom:
    values = tree.flatten(sample, index, [])
    nbytes = sum(value.nbytes for value in values if isinstance(value, torch.Tensor | np.ndarray))
    size = f", {nbytes:,} bytes" if nbytes else ""
    return NoRoom(f"{sample_named(index, label_in(sample))}: there is no memory for its arrays{size}.")


def _count(source: Any) -> int | None:
    """Return the length of a map-style source, or None for a source that must be iterated."""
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
    """Note the sample's index on an error that the source raised. If memory ran out, raise `NoRoom` instead."""
    if (cause := exhaustion.explained(error)) is not None:
        raise NoRoom(f"sample {index}: {cause}") from error
    add_note(error, f"raised while gpuloader was reading sample {index} of the source")
