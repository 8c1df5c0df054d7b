"""The option `index`: keeping a source's rows and findings in a saved dataset, which is mapped when it is opened.

Each column is a field of that dataset. One more tensor holds JSON, which says how the fields make up `Rows`.
"""

import contextlib
import hashlib
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from gpuloader._errors import DataError
from gpuloader._saved import atomic, container
from gpuloader.sources._archives import Archive
from gpuloader.sources._checking import Findings, Lengths, Skipped
from gpuloader.sources._options import Options
from gpuloader.sources._rows import Files, Rows
from gpuloader.sources._values import Values, compact

_VERSION = 2
"""An index of another version is made again. Raise it whenever listing the same files would give other rows."""
_MARK, _RECORD = "gpuloader_index", "index"
_OPENING = re.compile(rb'.{8}\{"__metadata__":\{[^{]*"gpuloader_dataset":"\{\\"%b\\":' % _MARK.encode(), re.S)
_PARTS = ("values", "offsets", "types")


class Index(NamedTuple):
    rows: Rows
    """With no columns for Parquet, which is its own list of rows."""
    findings: Findings
    key: str
    """A hash of the options, and of the size and the time of each file that was listed."""
    named: str
    """A hash of the size and the time of each file or archive that a row points at, and of `Rows.watched`."""


def key_of(files: Sequence[str], options: Options) -> str:
    """Return an index's `key`, for the files that `path` and `tars` stand for."""
    return _hash([_VERSION, {**vars(options), "index": None}], files)


def without_indexes(files: Iterable[str], index: str) -> list[str]:
    """Return the files, less the index at the path `index`, other indexes with its suffix and unfinished ones."""
    own, suffix = os.path.basename(index), os.path.splitext(index)[1]

    def is_listed(path: str) -> bool:
        if path.endswith(own) and os.path.realpath(path) == os.path.realpath(index):
            return False
        return not path.endswith(atomic.UNFINISHED) and not (path.endswith(suffix) and is_index(path))

    return list(filter(is_listed, files))


def named_in(rows: Rows) -> str:
    """Return an index's `named`. Members are left out, since their archives stand for them."""

    def paths(files: Files) -> Iterable[str]:
        if not files.archives:
            return files.names
        loose = np.flatnonzero(compact(files.archive).values < 0).tolist()
        return [*(archive.path for archive in files.archives), *(files.names[row] for row in loose)]

    named = itertools.chain(rows.watched, *map(paths, rows.files().values()))
    return _hash(None, (path for path, _ in itertools.groupby(named)))  # A recording's segments are mostly adjacent.


def _hash(facts: object, paths: Iterable[str]) -> str:
    digest = hashlib.sha256(json.dumps(facts).encode())
    for path in paths:
        try:
            status = os.stat(path)
            digest.update(f"{path!a} {status.st_size} {status.st_mtime_ns}\n".encode())
        except (OSError, ValueError):
            digest.update(f"{path!a}\n".encode())
    return digest.hexdigest()


def is_index(path: str) -> bool:
    """Tell an index by the start of its header, so that one which is cut or damaged further on still counts."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return bool(_OPENING.match(file.read(128)))
    return False


@contextlib.contextmanager
def making(path: str) -> Iterator[None]:
    """Let one process at a time make the index, where the system has locks. Elsewhere each makes the same one."""
    try:
        atomic.check_target(path, overwrite=True)
    except OSError as error:
        raise DataError(f"index={path!r} cannot be written: {error.strerror}.") from None
    if os.path.exists(path) and os.path.getsize(path) and not is_index(path):
        raise DataError(f"index={path!r} exists and is not an index, so it is not replaced. Give another path.")
    folder, name = os.path.split(os.path.realpath(path))
    lock = os.path.join(folder, f".{name}.lock")
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(open(lock, "ab"))
        except OSError as error:
            raise DataError(f"index={path!r} cannot be written ({error.strerror}). Give another path.") from None
        with contextlib.suppress(ImportError, OSError):
            import fcntl

            fcntl.lockf(file, fcntl.LOCK_EX)  # The system lets go of it if the process is killed.
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                os.remove(lock)


def write(path: str, index: Index, count: int) -> None:
    """Write the index of a source of `count` rows, all at once or not at all."""
    fields: dict[str, Values] = {}

    def field(name: str, cells: Sequence[Any]) -> str | None:
        if not len(cells):
            return None
        known = next((each for each, values in fields.items() if values is cells), None)
        while known is None and name in fields:
            name += "_"
        fields[known or name] = compact(cells)
        return known or name

    def column(name: str, cells: Sequence[Any] | Files) -> Any:
        if not isinstance(cells, Files):
            return field(name, cells)
        parts = {part: field(f"{name}:{part}", getattr(cells, part)) for part in Files.PER_ROW}
        return {"kind": cells.kind, "dtype": cells.dtype, "archives": cells.archives, "parts": parts}

    rows, lengths = index.rows, index.findings.lengths
    record = {
        "key": index.key,
        "named": index.named,
        "columns": {name: column(name, cells) for name, cells in rows.columns.items()},
        "lines": field(":line", rows.lines),
        "rows": {name: getattr(rows, name) for name in ("manifest", "unit", "sample_rate", "watched")},
        "lengths": {name: [field(f"{name}:length", each.values), each.slack] for name, each in lengths.items()},  # type: ignore[arg-type]
        "skipped": index.findings.skipped,
    }
    arrays = {f"{name}/{part}": getattr(each, part) for name, each in fields.items() for part in _PARTS}
    arrays = {name: array for name, array in arrays.items() if array is not None}
    record["arrays"] = {name: [array.dtype.name, array.shape] for name, array in arrays.items()}
    arrays[_RECORD] = np.frombuffer(bytearray(json.dumps(record).encode()), np.uint8)
    description = {
        _MARK: len(arrays[_RECORD]),
        "samples": count,
        "structure": {"type": "dict", "keys": list(fields), "children": [None] * len(fields)},
        "fields": {name: _entry(each) for name, each in fields.items()},
        "outputs": None,
    }
    tensors = {name: torch.from_numpy(array.reshape(-1)) for name, array in arrays.items()}
    try:
        with atomic.replacing(path, overwrite=True) as file:
            container.write(file, json.dumps(description, separators=(",", ":")), tensors, {})
    except OSError as error:
        raise DataError(f"index={path!r} cannot be written ({error.strerror}). Give another path.") from None


def _entry(column: Values) -> dict[str, Any]:
    """Describe a column as a field of a saved dataset."""
    if column.types is not None:
        return {"type": "objects", "options": {}}
    dtype, shape = column.values.dtype.name, column.values.shape[1:] if column.offsets is None else [-1]
    return {"type": "array", "dtype": dtype, "storage_dtype": dtype, "shape": shape, "options": {}}


def load(path: str, key: str, folder: str, *, verify: bool = True) -> Index | None:
    """Return the index at `path`, or None if there is none with this `key`, or it is damaged.

    Relative paths in it start from `folder`.
    """
    try:
        with open(path, "rb") as file:
            stored = container.Container(file)
        text = stored.tensor(_RECORD, torch.uint8, json.loads(stored.description)[_MARK])
        stored.verify_tensors(_RECORD)
        if (record := json.loads(text.numpy().tobytes()))["key"] != key:
            return None
        if verify:
            stored.verify_tensors()
    except (OSError, DataError, KeyError):
        return None
    arrays = {
        name: stored.tensor(name, container.dtype_named(dtype), int(np.prod(shape))).numpy().reshape(shape)
        for name, (dtype, shape) in record["arrays"].items()
    }
    names = {name.rpartition("/")[0] for name in arrays}
    fields: dict[str | None, Any] = {name: Values(*(arrays.get(f"{name}/{part}") for part in _PARTS)) for name in names}  # type: ignore[arg-type]
    fields[None] = ()

    def column(entry: Any) -> Any:
        if not isinstance(entry, dict):
            return fields[entry]
        parts = {part: fields[name] for part, name in entry["parts"].items()}
        archives = [Archive(*each) for each in entry["archives"]]
        return Files(entry["kind"], dtype=entry["dtype"], archives=archives, folder=folder, **parts)

    columns = {name: column(entry) for name, entry in record["columns"].items()}
    lengths = {name: Lengths(fields[field].values, slack) for name, (field, slack) in record["lengths"].items()}
    findings = Findings([Skipped(*each) for each in record["skipped"]], lengths)
    return Index(Rows(columns, lines=fields[record["lines"]], **record["rows"]), findings, key, record["named"])
