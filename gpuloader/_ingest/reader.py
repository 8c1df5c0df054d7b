"""Reading samples from a source into chunks. In a worker process, this is all that runs."""

import pickle
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from gpuloader._errors import BadSample, DataError, naming_samples
from gpuloader._ingest import randomness
from gpuloader._ingest.chunk import Chunk
from gpuloader._schema import structure

CHUNK_BYTES = 4 << 20
CHUNK_SAMPLES = 4096
_PROBES = 8


class Reader(Dataset[bytes]):
    """Every sample is held to the structure of sample 0."""

    def __init__(self, source: Any, names: Sequence[str] | None) -> None:
        self._source, self._names = source, names
        self._structure: structure.Node | None = None

    def in_order(self, count: int) -> Iterator[Chunk]:
        """The chunks of a map-style source."""
        return self._chunks((index, self._read(index)) for index in range(count))

    def until_exhausted(self) -> Iterator[Chunk]:
        """The chunks of an iterable source."""
        return self._chunks(self._iterate())

    def probe(self, count: int) -> None:
        """Read a few samples twice, and raise `DataError` if one comes back changed."""
        for index in np.unique(np.linspace(0, count - 1, _PROBES).astype(np.int64)).tolist():
            first, second = (next(self._chunks([(index, self._read(index))])) for _ in range(2))
            if (name := randomness.changed_field(first, second)) is not None:
                with naming_samples({index: first.labels[0]}.get):
                    raise BadSample(name, index, f"it changed when it was read again. {randomness.ADVICE}")

    def __getitem__(self, task: range | int) -> bytes:
        """A worker's answer to a range of samples, or to a request to probe so many.

        It goes back as plain bytes, because each tensor sent from a worker costs a file descriptor.
        """
        state = randomness.RandomState()
        result: list[Chunk] | DataError = []
        try:
            if isinstance(task, int):
                self.probe(task)
            else:
                if self._structure is None and task.start:
                    self._structure = structure.infer(self._read(0), self._names)
                result = list(self._chunks((index, self._read(index)) for index in task))
        except DataError as error:  # torch would bury its message under a traceback.
            result = error
        return pickle.dumps((result, state.moved()), pickle.HIGHEST_PROTOCOL)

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


def _note_index(error: Exception, index: int) -> None:
    """Add the index to an error of the source's, keeping its type and its traceback."""
    note = f"raised while gpuloader was reading sample {index} of the source"
    if sys.version_info >= (3, 11):
        error.add_note(note)
    else:
        cause = LookupError(note)
        cause.__cause__, cause.__context__ = error.__cause__, error.__context__
        error.__cause__ = cause
