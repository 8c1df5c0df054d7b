"""The entry point: checks the options, and chooses between files and a manifest."""

import functools
import os
from collections.abc import Sequence
from typing import Any

from torch.utils.data import Dataset

from gpuloader._errors import DataError, naming
from gpuloader._saved.atomic import refuse_unfinished
from gpuloader._saved.container import is_safetensors
from gpuloader.sources._arrays import is_array_file, load_file
from gpuloader.sources._cells import BadLine
from gpuloader.sources._datasets import Files, Manifest
from gpuloader.sources._table import read_table


def read(
    path: str | os.PathLike[str],
    *,
    root: str | os.PathLike[str] | None = None,
    names: Sequence[str] | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    allow_pickle: bool = False,
) -> Dataset[dict[str, Any]]:
    """A map-style dataset of dicts, over `.npy`, `.npz` and `.pt` files or over the rows of a manifest.

    The files are found now, and each is loaded, on the CPU, when its sample is asked for. None is kept open,
    and the dataset can be pickled.

    Args:
        path: A folder (searched recursively), a glob or one array file, giving the fields `data` and `path`
            in sorted order; an `.npz` or a saved dict gives its own names. Or a manifest: a pipe-separated
            filelist, TSV, CSV or JSON Lines, giving a field for each column.
        root: Where a manifest's relative paths start. By default, its own folder.
        names: A name for each of a manifest's columns, in place of its header if it has one.
        delimiter: The character between cells. By default it is detected.
        encoding: Of a manifest with no byte-order mark. By default, UTF-8.
        allow_pickle: Load files that hold arbitrary Python objects. Such a file can run any code.

    Raises:
        DataError: Something is missing, damaged or ambiguous. The message gives the file, the line and the fix.
    """
    path = os.fspath(path)
    _check_options(names, delimiter, encoding)
    # Relative paths keep their meaning if the process later changes its directory.
    load = functools.partial(load_file, folder=os.getcwd(), allow_pickle=allow_pickle)
    try:
        if not os.path.exists(path) and not any(mark in path for mark in "*?["):
            raise DataError(f"{path}: there is no such file or folder.")
        if os.path.isdir(path) or is_array_file(path) or not os.path.exists(path):
            for option, value in {"root": root, "names": names, "delimiter": delimiter, "encoding": encoding}.items():
                if value is not None:
                    raise DataError(f"{path}: {option}= does not apply to array files. Leave it out.")
            return Files(path, load)
        with naming(path):
            refuse_unfinished(path)
        if is_safetensors(path):
            raise DataError(f"{path}: it is a safetensors file. If it is a saved dataset, use GPUDataset.load.")
        columns, lines = read_table(path, names, delimiter, encoding)
        if not lines:
            raise DataError(f"{path}: the manifest has no rows of data. Give it a line for each sample.")
        return Manifest(path, columns, lines, os.path.dirname(path) if root is None else os.fspath(root), load)
    except BadLine as bad:
        raise DataError(f"{path}, {bad}") from None
    except OSError as error:
        raise DataError(f"{error.filename or path}: it cannot be read ({error.strerror}).") from None


def _check_options(names: Sequence[str] | None, delimiter: str | None, encoding: str | None) -> None:
    if names is not None:
        if isinstance(names, str) or not all(isinstance(name, str) and name for name in names):
            raise DataError(f"names must be a sequence of strings, such as ('mel', 'text'); found {names!r}")
        if len(set(names)) < len(names):
            raise DataError(f"names must all differ; found {names!r}")
    if delimiter is not None and (not isinstance(delimiter, str) or len(delimiter) != 1 or delimiter in '"\r\n'):
        raise DataError(f"delimiter must be one character, and not a quote or a line break; found {delimiter!r}")
    if encoding is not None:
        try:
            "".encode(encoding)
        except LookupError:
            raise DataError(f"unknown encoding {encoding!r}. Use one of Python's, such as 'cp1252'.") from None
