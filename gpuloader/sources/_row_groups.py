"""Parquet files as one run of row groups. Every failure is a `DataError` that names the file."""

import bisect
import collections
import contextlib
import os
import zlib
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from gpuloader._errors import DataError
from gpuloader._ingest.arrow_batches import LISTS
from gpuloader.sources._opening import COPY_AGAIN, opened, progress
from gpuloader.sources._partitions import partitions
from gpuloader.sources._paths import below_their_top

_TEXT = (pa.string(), pa.large_string())
_BYTES = (pa.binary(), pa.large_binary())
_READ_BYTES = 1 << 20


class RowGroup(NamedTuple):
    path: str
    number: int
    rows: range
    """The group's rows, as its file counts them."""
    start: int
    """The index of its first row among all the files' rows."""

    @property
    def stop(self) -> int:
        return self.start + len(self.rows)


class RowGroups:
    """The row groups of Parquet files. Only the footers are read at first.

    A file is open only while one of its row groups is read.
    """

    def __init__(self, given: str, paths: Sequence[str]) -> None:
        """`paths` are the files of the folder or the glob that was `given`."""
        self.notes: dict[bytes, str] = {}
        """Each of Hugging Face's notes on the columns, with the first file that has it."""
        self._folder = os.getcwd()
        self._groups: list[RowGroup] = []
        self._footer: tuple[str, pq.FileMetaData] | None = None
        self._schemas: list[tuple[str, pa.Schema]] = []
        """The schema of each file that differs from the file before."""
        for path in progress(paths, "Listing", "files"):
            with self._opened(path) as file:
                schema, footer = file.schema_arrow, file.metadata
                counts = [footer.row_group(number).num_rows for number in range(footer.num_row_groups)]
                if sum(counts) != footer.num_rows or min(counts, default=0) < 0:
                    raise pa.ArrowInvalid("its counts of rows disagree")
            if not any(counts):  # Writers often give an empty shard no columns, or no types.
                continue
            if repeated := [name for name, count in collections.Counter(schema.names).items() if count > 1]:
                raise DataError(f"{path}: two columns are both named {repeated[0]!r}. Rename or drop one of them.")
            if not self._schemas or schema != self._schemas[-1][1]:
                self._schemas.append((path, schema))
            self.notes.setdefault((schema.metadata or {}).get(b"huggingface", b""), path)
            first, row = len(self), 0
            for number, count in enumerate(counts):
                if count:
                    self._groups.append(RowGroup(path, number, range(row, row + count), first + row))
                row += count
        self._files = {path: at for at, path in enumerate(dict.fromkeys(group.path for group in self._groups))}
        if self._groups:
            fields: dict[str, pa.Field] = {}
            for field in (field for _, schema in self._schemas for field in schema):
                if field.name not in fields or fields[field.name].type == pa.null():
                    fields[field.name] = field
            self._partitions = partitions(given, [*self._files], fields)
            self.schema = pa.schema([*fields.values(), *self._partitions.schema], self._schemas[0][1].metadata)
            """Every column that any file has. `check` tells whether all have it."""

    def check(self, names: Container[str]) -> None:
        """Raise `DataError` unless the files agree on the columns with these names."""
        (first, model), *others = ((path, [f for f in schema if f.name in names]) for path, schema in self._schemas)
        for path, fields in others:
            _check_schema(path, pa.schema(fields), first, pa.schema(model))

    def __len__(self) -> int:
        """Return the number of rows."""
        return self._groups[-1].stop if self._groups else 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_footer": None}

    def holding(self, index: int) -> RowGroup:
        return self._groups[bisect.bisect(self._groups, index, key=lambda group: group.start) - 1]

    def read(self, group: RowGroup, columns: Sequence[str]) -> pa.Table:
        in_folders = self._partitions.column_names
        with self._opened(group.path) as file:
            # On this thread, since the rows are often read in forked workers, and threads each keep their own heap.
            table = file.read_row_group(group.number, [n for n in columns if n not in in_folders], use_threads=False)
            table.validate(full=True)
            if len(table) != len(group.rows):
                raise pa.ArrowInvalid(f"row group {group.number} has {len(table):,} of its {len(group.rows):,} rows")
            for name in in_folders:
                table = table.append_column(
                    name, pa.repeat(self._partitions[name][self._files[group.path]], len(table))
                )
            return table.select(columns)

    def listing(self) -> Iterator[Any]:
        """Yield each file's name with a checksum of its footer, which has its columns' sizes and ranges."""
        for path, name in zip(self._files, below_their_top([*self._files]), strict=True):
            with opened(os.path.join(self._folder, path), path) as stream:
                stream.seek(-8, os.SEEK_END)
                stream.seek(-8 - int.from_bytes(stream.read(4), "little"), os.SEEK_END)
                yield name, zlib.crc32(stream.read())

    @contextlib.contextmanager
    def _opened(self, path: str) -> Iterator[pq.ParquetFile]:
        # The footer describes every row group, so parsing it for each would take quadratic time.
        known = self._footer
        footer = known[1] if known and known[0] == path else None
        with opened(os.path.join(self._folder, path), path) as stream:
            try:
                file = pq.ParquetFile(
                    stream, metadata=footer, buffer_size=_READ_BYTES, pre_buffer=False, page_checksum_verification=True
                )
                self._footer = path, file.metadata
                yield file
            except MemoryError:
                raise
            except (pa.ArrowException, OSError, UnicodeError, KeyError) as error:
                detail = str(error).partition("\n")[0][:200].rstrip(". ")
                problem = f"it is truncated, damaged or not Parquet that pyarrow reads ({detail})."
                raise DataError(f"{problem} {COPY_AGAIN}") from None


def _check_schema(path: str, schema: pa.Schema, first: str, model: pa.Schema) -> None:
    names = schema.names
    fix = "Give a glob of the files that belong together, or name the columns that they all have in columns=."
    if odd := sorted(set(names) ^ set(model.names)):
        problem = f"it has the column {odd[0]!r}, but {first} has not"
        if odd[0] not in names:
            problem = f"it has no column {odd[0]!r}, but {first} has"
        raise DataError(f"{path}: {problem}. {fix}")
    for field in schema:
        if not _alike(field.type, expected := model.field(field.name).type):
            raise DataError(f"{path}: column {field.name!r} is {field.type}, but in {first} it is {expected}. {fix}")


def _alike(one: pa.DataType, other: pa.DataType) -> bool:
    """Tell whether two types give the same samples. Writers store them differently, and leave empty ones untyped."""
    one, other = (each.value_type if pa.types.is_dictionary(each) else each for each in (one, other))
    if isinstance(one, LISTS) and isinstance(other, LISTS):
        return _alike(one.value_type, other.value_type)
    if pa.types.is_struct(one) and pa.types.is_struct(other):
        ours, theirs = ({field.name: field.type for field in each} for each in (one, other))
        return ours.keys() == theirs.keys() and all(_alike(ours[name], theirs[name]) for name in ours)
    return one == other or pa.null() in (one, other) or any(one in kind and other in kind for kind in (_TEXT, _BYTES))


def holds_files(kind: pa.DataType) -> bool:
    """Tell whether a column's cells are `{bytes}`, or `{bytes, path}` as Hugging Face stores recordings and images."""
    forms = {"bytes": pa.binary()}, {"bytes": pa.binary(), "path": pa.string()}
    return any(_alike(kind, pa.struct(form)) for form in forms) and kind != pa.null()
