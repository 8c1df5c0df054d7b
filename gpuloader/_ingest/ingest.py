"""Turning chunks of samples into finished columns."""

from collections.abc import Callable, Mapping

from gpuloader._errors import naming_samples
from gpuloader._field import Field
from gpuloader._ingest.buffer import Buffer
from gpuloader._ingest.builder import ColumnBuilder
from gpuloader._ingest.chunk import Chunk
from gpuloader._schema import declared
from gpuloader._schema.structure import Node
from gpuloader._storage.column import Column, Objects


class Ingest:
    """Takes chunks in sample order."""

    def __init__(self, structure: Node, fields: declared.Fields, new_buffer: Callable[[str], Buffer]) -> None:
        self.structure = structure
        self.fields: Mapping[str, Field] = declared.by_name(fields, structure)
        self.labels: list[object] = []
        self._builders = {name: ColumnBuilder(name, field, new_buffer(name)) for name, field in self.fields.items()}

    def __len__(self) -> int:
        return len(self.labels)

    def append(self, chunk: Chunk) -> None:
        self.labels += chunk.labels
        with naming_samples(self.labels.__getitem__):
            for name, builder in self._builders.items():
                builder.append(chunk.fields[name], len(chunk))

    def abandon(self) -> dict[str, int]:
        """Let go of what was read, and return each field's bytes."""
        return {name: self._builders.pop(name).nbytes for name in list(self._builders)}

    def finish(self) -> dict[str, Column | Objects]:
        sequences = declared.sequences(self.fields)
        with naming_samples(self.labels.__getitem__):
            return {
                name: self._builders.pop(name).finish(is_sequence=name in sequences, infer=True) for name in self.fields
            }
