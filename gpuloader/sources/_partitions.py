"""The columns that only the folders of Parquet files hold, such as `speaker=3`."""

import os
import re
import urllib.parse
from collections.abc import Container, Sequence

import pyarrow as pa

from gpuloader._errors import DataError
from gpuloader.sources._splits import top_of

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_NULL = "__HIVE_DEFAULT_PARTITION__"


def partitions(given: str, paths: Sequence[str], stored: Container[str]) -> pa.Table:
    """Return a row for each file, with a column for each folder such as `speaker=3` that is not `stored` in them.

    Only folders below the path that was `given` count, or from a glob's first wildcard on.
    """
    top, rows = top_of(given), []
    for path in paths:
        pairs = (name.partition("=") for name in os.path.relpath(path, top or os.curdir).split(os.sep)[:-1])
        row = {urllib.parse.unquote(key): urllib.parse.unquote(value) for key, mark, value in pairs if key and mark}
        rows.append({key: None if value == _NULL else value for key, value in row.items() if key not in stored})
        if odd := sorted(rows[-1].keys() ^ rows[0].keys()):
            raise DataError(
                f"{path} and {paths[0]}: only one is in a folder that gives the column {odd[0]!r}. "
                "Move the other into one, or give a glob of the files that belong together."
            )
    columns = {}
    for key in rows[0]:
        texts = pa.array(cells := [row[key] for row in rows], pa.string())
        is_number = any(cells) and all(cell is None or _INTEGER.fullmatch(cell) for cell in cells)
        columns[key] = texts.cast(pa.int64()) if is_number else texts
    return pa.table(columns)
