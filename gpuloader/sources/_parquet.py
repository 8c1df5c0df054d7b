"""The dataset over Parquet files. Imported only when one is read, since it needs pyarrow."""

import contextlib
import dataclasses
import io
import itertools
import json
import math
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from gpuloader._errors import DataError
from gpuloader._ingest import arrow
from gpuloader._ingest.arrow_batches import in_order
from gpuloader._ingest.cells import ByRows, Tables, is_one_run
from gpuloader._schema.structure import Node
from gpuloader._types import Ints
from gpuloader.sources._audio import HIGHEST_RATE, Waveform
from gpuloader.sources._bounds import Bounds, bounds_in
from gpuloader.sources._cells import Columns, Manifest, excerpt
from gpuloader.sources._columns import check_added, check_template
from gpuloader.sources._kinds import is_audio_file
from gpuloader.sources._opening import File
from gpuloader.sources._options import Options
from gpuloader.sources._paths import fill, locate
from gpuloader.sources._row_groups import RowGroup, RowGroups, holds_files
from gpuloader.sources._rows import Files, Rows, path_field
from gpuloader.sources._segments import segments_in
from gpuloader.sources._source import Source
from gpuloader.sources._splits import refuse_splits


@dataclasses.dataclass
class Cells(Files):
    """A column of recordings in Arrow cells. A row with no bytes is read from the path in `names`."""

    contents: pa.ChunkedArray = None
    column: str = ""

    def file(self, row: int, *, partly: bool = False) -> File:
        return super().file(row) if self.names[row] else lambda: self._open(row)

    def _open(self, row: int) -> io.BytesIO:
        if (data := self.contents[row].as_py()) is None:
            raise DataError("it has neither bytes nor a path. Give it a recording, or leave out this row.")
        return io.BytesIO(data)

    def label(self, row: int) -> str:
        return self.names[row] or f"column {self.column!r}"


class _Loaded(NamedTuple):
    group: RowGroup
    table: pa.Table
    """The fields that need no loading."""
    with_nulls: list[str]
    """The columns of `table` that have a null among numbers."""
    rows: Rows
    """The fields that are loaded."""


class Parquet(Source):
    """A source that makes its `Rows` a row group at a time, and holds only the latest."""

    def __init__(self, given: str, paths: Sequence[str], options: Options) -> None:
        """`paths` are the files of the folder or the glob that was `given`."""
        refuse_splits(given, paths)
        super().__init__(Rows({}), options)
        self._groups = RowGroups(given, paths)
        self._count = len(self._groups)
        self._bounds: Bounds | None = None
        self._latest: _Loaded | None = None
        templates, audio = options.files, options.audio
        if not self._groups:
            others = ", nor have the other files" if len(paths) > 1 else ""
            raise DataError(f"{paths[0]}: it has no rows{others}. Give it a row for each sample.")
        first, schema = self._groups.holding(0), self._groups.schema
        self._names: list[str] = schema.names
        self._filled_from = [name for name in self._names if any(f"{{{name}}}" in each for each in templates.values())]
        self._groups.check(self._filled_from if options.columns else self._names)

        head = self._groups.read(first, self._filled_from) if self._filled_from else pa.table({})
        table = self._as_manifest(first, head)
        check_added(table, self._names, templates)
        named = self._named = [field for field, each in templates.items() if is_audio_file(fill(field, each, table)[0])]
        self._cells = _audio_columns(schema, templates) if audio or named else {}
        self._audio = [*self._cells, *named]
        if audio and not self._audio:
            column = next((name for name in ("audio", "wav", "file") if name in self._names), "path")
            raise DataError(
                f"{first.path}: none of the columns {self._names} holds recordings as {{bytes, path}}. If one has "
                f"their paths, say which, as in files={{'audio': '{{{column}}}'}}. Or leave the options for audio out."
            )

        # A column that gives way to what it names keeps its paths under another name, as in a manifest.
        self._labels: dict[str, str] = {}
        for field, column in (self._cells | {name: name for name in templates if name in self._names}).items():
            if field not in self._cells or schema.field(column).type.num_fields > 1:
                self._labels[column] = path_field(field, {*self._names, *templates, *self._labels.values()})
        self._plain = [name for name in self._names if name not in (*self._cells.values(), *templates)]
        options.check_columns(given, [*self._labels.values(), *self._plain, *self._cells, *templates], self._audio)
        self._choose_fields()
        named = [field for field in named if field in self._audio]
        if self._audio:
            shares_files = bool(named) and len(set(fill(named[0], templates[named[0]], table))) < len(table.lines)
            kinds = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal
            numeric = {each.name for each in schema if any(is_kind(each.type) for is_kind in kinds)}
            self._bounds = bounds_in(
                first.path, self._names, options.segment, shares_files=shares_files, is_numeric=numeric.__contains__
            )
            self._rows.sample_rate = options.sample_rate or _declared_rate(self._groups.notes, self._cells.values())
        used = {*self._plain, *self._labels, *self._cells.values(), *self._filled_from}
        self._stored = [name for name in self._names if name in used or (self._bounds and name in self._bounds.columns)]
        self._groups.check(self._stored)

    def _choose_fields(self) -> None:
        """Keep the fields that the option `columns` names, and the files whose paths it names."""
        wants = self._options.wants
        self._plain, self._audio = list(filter(wants, self._plain)), list(filter(wants, self._audio))
        self._labels = {column: label for column, label in self._labels.items() if wants(label)}
        self._templates = {
            name: each for name, each in self._options.files.items() if wants(name) or name in self._labels
        }
        self._cells = {field: column for field, column in self._cells.items() if wants(field)}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_latest": None}

    def _listing(self) -> Iterable[Any]:
        return [*self._groups.listing(), self._bounds and tuple(self._bounds)]

    def _undecoded(self) -> str | None:
        recordings = () if self._audio else _audio_columns(self._groups.schema, {}).values()
        return next(filter(self._options.wants, recordings), None)

    def _read_columns(self, indices: Ints, structure: Node) -> Tables:
        """Yield a run of samples by row groups. Samples with files to load are read while their group is the latest."""
        if not is_one_run(indices):
            yield ByRows(len(indices))
            return
        row, end = self._row(int(indices[0])), self._row(int(indices[-1])) + 1
        skipped = {each.row for each in self._findings.skipped}
        while row < end:
            group = self._groups.holding(row)
            rows = range(row, min(end, group.stop))
            table = self._loaded(group).table.slice(row - group.start, len(rows))
            if skipped and not skipped.isdisjoint(rows):
                kept = [at for at, each in enumerate(rows) if each not in skipped]
                table = table.take(kept) if kept else table.slice(0, 0)
            if set(table.column_names) == set(structure.keys):
                yield from arrow.tables_of(in_order(table), structure)
            elif len(table):
                yield ByRows(len(table))
            del table
            row = group.stop

    def _find(self, row: int) -> tuple[Rows, int]:
        group = self._groups.holding(row)
        return self._loaded(group).rows, row - group.start

    def _sample(self, index: int, waveforms: Mapping[str, Waveform]) -> dict[str, Any]:
        group, table, with_nulls, rows = self._loaded(self._groups.holding(self._row(index)))
        row = self._row(index) - group.start
        for name in with_nulls:
            if column := arrow.null_among_numbers(table[name].slice(row, 1), name):
                raise DataError(
                    f"{_place(group, row)}: column {column!r} has a null among numbers. "
                    "Fill it in, or leave the column out by naming the others in columns=."
                )
        arrays = {field: self._load(rows, files, row) for field, files in rows.files("array").items()}
        return arrow.row(table, row) | {**waveforms, **arrays}

    def _file_of(self, field: str, index: int) -> str | None:
        if any(f"{field}.".startswith(f"{name}.") for name in self._templates):
            return super()._file_of(field, index)
        group = self._groups.holding(row := self._row(index))
        return _place(group, row - group.start)

    def _loaded(self, group: RowGroup) -> _Loaded:
        if (latest := self._latest) is None or latest.group != group:
            latest = self._latest = None  # Two are never held at once.
            latest = self._latest = self._load_group(group)
        return latest

    def _load_group(self, group: RowGroup) -> _Loaded:
        stored = self._groups.read(group, self._stored)
        table = self._as_manifest(group, stored)
        given, skip_bad = self._options.root, self._options.skip_bad
        root = os.path.join(self._folder, os.path.dirname(group.path) if given is None else given)

        filled = {field: fill(field, template, table) for field, template in self._templates.items()}
        for field, cells in filled.items():
            check_template(table, field, cells, is_audio=field in self._named)
        located = locate(table, filled, root, skip_bad) if filled else {}

        loaded: dict[str, Sequence[Any] | Files] = {}
        segments = segments_in(table, self._bounds)
        for field, name in self._cells.items():
            contents = pc.struct_field(stored[name], "bytes")
            pairs = zip(_paths_in(stored[name]).to_pylist(), contents.is_null().to_pylist(), strict=True)
            outside = {at: path for at, (path, has_no_bytes) in enumerate(pairs) if path and has_no_bytes}
            lines = table._replace(lines=[group.rows[at] for at in outside])
            found = dict(zip(outside, locate(lines, {field: [*outside.values()]}, root, skip_bad)[field], strict=True))
            names = [found.get(at, "") for at in range(len(group.rows))]
            loaded[field] = Cells("audio", names, segments, contents=contents, column=name)
        for field in filter(self._options.wants, located):
            paths = located[field]
            loaded[field] = Files("audio", paths, segments) if field in self._audio else Files("array", paths)

        # The paths go first, because errors label a sample with the first field that could be its name.
        columns = {
            label: pa.array(located[name]) if name in located else _paths_in(stored[name])
            for name, label in self._labels.items()
        }
        columns |= {name: _with_nan(stored[name], self._groups.schema.field(name).type) for name in self._plain}
        plain = pa.table(columns) if columns else stored.select([])
        with_nulls = [name for name in columns if arrow.null_among_numbers(plain[name], name)]
        return _Loaded(group, plain, with_nulls, Rows(loaded, group.path, group.rows, "row"))

    def _as_manifest(self, group: RowGroup, stored: pa.Table) -> Manifest:
        """Return a row group as a manifest, with cells only in the columns that templates and segments use."""
        columns: Columns = dict.fromkeys(self._names, ())
        for name in stored.column_names:
            if name in self._filled_from or (self._bounds and name in self._bounds.columns):
                columns[name] = stored[name].to_pylist()
        return Manifest(group.path, columns, columns, group.rows, "row")


def _paths_in(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.struct_field(cells, "path") if cells.type.num_fields > 1 else pa.nulls(len(cells))


def _with_nan(column: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray:
    """Return a column with NaN for its nulls, if its `kind` in the files that give it a type is a float."""
    if not column.null_count or not pa.types.is_floating(kind):
        return column
    return column.cast(pa.float64()).fill_null(math.nan).cast(kind)


def _place(group: RowGroup, at: int) -> str:
    return f"{group.path}, row {group.rows[at]}"


def _declared_rate(notes: Mapping[bytes, str], columns: Collection[str]) -> int | None:
    """Return the rate that Hugging Face's notes give for the columns, at which its own reader delivers them."""
    rates: dict[int, str] = {}
    for (note, path), name in itertools.product(notes.items(), columns):
        with contextlib.suppress(KeyError, TypeError, ValueError):
            if (rate := json.loads(note)["info"]["features"][name]["sampling_rate"]) is not None:
                rates.setdefault(rate, f"{path} declares {excerpt(rate)} Hz for column {name!r}")
    if len(rates) > 1 or not all(type(rate) is int and 0 < rate <= HIGHEST_RATE for rate in rates):
        raise DataError(f"{', and '.join([*rates.values()][:2])}. Pass sample_rate= to say which rate to deliver.")
    return next(iter(rates), None)


def _audio_columns(schema: pa.Schema, templates: Mapping[str, str]) -> dict[str, str]:
    """Return the columns of recordings, by field. Only Hugging Face's note in the file tells them from images."""
    names = [field.name for field in schema if holds_files(field.type)]
    with contextlib.suppress(KeyError, TypeError, ValueError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        names = [name for name in names if features[name]["_type"] == "Audio"]
    if len(names) == 1 and "audio" not in (*schema.names, *templates):
        return {"audio": names[0]}
    return {name: name for name in names}
