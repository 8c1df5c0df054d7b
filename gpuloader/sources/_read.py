"""The entry point: checks the options, and chooses between files and a manifest."""

import functools
import importlib
import numbers
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from gpuloader._errors import DataError, naming
from gpuloader._saved.atomic import refuse_unfinished
from gpuloader._saved.container import is_safetensors
from gpuloader.sources._arrays import load_file
from gpuloader.sources._audio import HIGHEST_RATE, Channel
from gpuloader.sources._cells import BadLine
from gpuloader.sources._columns import lay_out
from gpuloader.sources._datasets import Files, Manifest, Recordings, Source
from gpuloader.sources._kinds import holds_sound, is_array_file, is_audio_file
from gpuloader.sources._paths import find_parquet
from gpuloader.sources._table import read_table


def read(
    path: str | os.PathLike[str],
    *,
    root: str | os.PathLike[str] | None = None,
    names: Sequence[str] | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    allow_pickle: bool = False,
    files: Mapping[str, str | os.PathLike[str]] | None = None,
    audio: bool = False,
    sample_rate: int | None = None,
    channel: int | Literal["mean"] | None = None,
    segment: Literal["seconds", "samples", False] | None = None,
) -> Source:
    """A map-style dataset of dicts, over `.npy`, `.npz` and `.pt` files, recordings, a manifest, or Parquet.

    The files are found now, and each is loaded, on the CPU, when its sample is asked for. None is kept open,
    and the dataset can be pickled. Its `sample_rate` is that of its audio, or None if it decodes none.

    Args:
        path: A folder (searched recursively), a glob or one array file, giving the fields `data` and `path`
            in sorted order; an `.npz` or a saved dict gives its own names. Or a manifest: a pipe-separated
            filelist, TSV, CSV, JSON or JSON Lines, gzipped or not, giving a field for each column. Or
            `.parquet` files, as one file, a glob or a folder, which are read a row group at a time.
        root: Where the relative paths in a manifest or a Parquet file start. By default, its own folder.
        names: A name for each of a manifest's columns, in place of its header if it has one.
        delimiter: The character between cells. By default it is detected.
        encoding: Of a manifest with no byte-order mark. By default, UTF-8.
        allow_pickle: Load files that hold arbitrary Python objects. Such a file can run any code.
        files: Fields to add to a manifest's rows, each loaded from the path that the row's cells fill in, as in
            `{"audio": "wavs/{id}.wav"}`. The files are arrays or recordings.
        audio: Decode the recordings in a folder, or in a manifest's first column of them, into the field `audio`:
            float32 `[T]`. An `offset` column, with `duration`, picks a segment in seconds. `sample_rate`,
            `channel`, a unit in `segment` or a recording in `files` implies it. In Parquet, it decodes cells of
            `{bytes, path}`.
        sample_rate: Resample to this rate, with soxr. By default it is the rate that a Parquet file declares, and
            otherwise all files must share one.
        channel: The one to take, from 0, or `"mean"`. By default, a file must have only one.
        segment: `"seconds"` or `"samples"`: the unit of the columns `start` (or `begin`, or `offset`) and `stop`
            (or `end`), which pick a part of each recording. `False` says that they do not. A manifest that has such
            a pair needs one of the three. SpeechBrain's `{file, start, stop}` cells are always in samples.

    Raises:
        DataError: Something is missing, damaged or ambiguous. The message gives the file, the line and the fix.
        ImportError: Audio needs soundfile and soxr, and Parquet needs pyarrow.
    """
    path = os.fspath(path)
    _check_options(names, delimiter, encoding)
    templates = _templates(files)
    sample_rate, channel = _audio_options(audio, sample_rate, channel)
    if segment is not None and segment is not False and segment not in ("seconds", "samples"):
        raise DataError(f"segment must be 'seconds', 'samples' or False; found {segment!r}")
    audio = audio or sample_rate is not None or channel is not None or bool(segment)
    # Relative paths keep their meaning if the process later changes its directory.
    load = functools.partial(load_file, folder=os.getcwd(), allow_pickle=allow_pickle)
    try:
        if not os.path.exists(path) and not any(mark in path for mark in "*?["):
            raise DataError(f"{path}: there is no such file or folder.")
        root = None if root is None else os.fspath(root)
        # Arrays or recordings go before the Parquet files among them, unless an option cannot be meant for those.
        unless = None if templates or root is not None else is_audio_file if audio else is_array_file
        if paths := find_parquet(path, unless=unless):
            _refuse_options(path, "Parquet", names=names, delimiter=delimiter, encoding=encoding)
            _require_pyarrow()
            from gpuloader.sources._parquet import Parquet

            return Parquet(path, paths, root, templates, load, audio, sample_rate, channel, segment)
        if os.path.isdir(path) or is_array_file(path) or (audio and holds_sound(path)) or not os.path.exists(path):
            given = {"root": root, "names": names, "delimiter": delimiter, "encoding": encoding, "files": files or None}
            _refuse_options(path, "audio" if audio else "array", **given, segment=segment or None)
            return Recordings(path, sample_rate, channel) if audio else Files(path, load)
        with naming(path):
            refuse_unfinished(path)
        if is_safetensors(path):
            raise DataError(f"{path}: it is a safetensors file. If it is a saved dataset, use GPUDataset.load.")
        table = read_table(path, names, delimiter, encoding, names_files=audio or bool(templates))
        if not table.lines:
            raise DataError(f"{path}: the manifest has no rows of data. Give it a line for each sample.")
        root = os.path.dirname(path) if root is None else root
        return Manifest(table, lay_out(table, templates, segment, audio=audio), root, load, sample_rate, channel)
    except BadLine as bad:
        raise DataError(f"{path}, {bad}") from None
    except OSError as error:
        raise DataError(f"{error.filename or path}: it cannot be read ({error.strerror}).") from None


def _refuse_options(path: str, kind: str, **given: Any) -> None:
    for option, value in given.items():
        if value is not None:
            raise DataError(f"{path}: {option}= does not apply to {kind} files. Leave it out, or give a manifest.")


def _require_pyarrow() -> None:
    try:
        importlib.import_module("pyarrow.parquet")
    except ImportError as error:
        raise ImportError(
            "reading Parquet needs pyarrow. Run `pip install pyarrow`, "
            'or `pip install ".[arrow]"` in gpuloader\'s own folder.',
            name="pyarrow",
        ) from error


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


def _templates(files: Any) -> dict[str, str]:
    if files is None:
        return {}
    if not isinstance(files, Mapping) or not all(
        isinstance(field, str) and field and isinstance(path, str | os.PathLike) for field, path in files.items()
    ):
        raise DataError(f"files must map fields to paths, as in {{'audio': 'wavs/{{id}}.wav'}}; found {files!r}")
    return {field: os.fspath(path) for field, path in files.items()}


def _audio_options(audio: Any, sample_rate: Any, channel: Any) -> tuple[int | None, Channel]:
    def is_integer(value: Any) -> bool:
        return isinstance(value, numbers.Integral) and not isinstance(value, bool)

    if not isinstance(audio, bool):
        raise DataError(f"audio must be True or False; found {audio!r}. To choose a column, use files=.")
    if sample_rate is not None and not (is_integer(sample_rate) and 0 < sample_rate <= HIGHEST_RATE):
        raise DataError(f"sample_rate must be an integer from 1 to {HIGHEST_RATE:,}, in Hz; found {sample_rate!r}")
    if channel not in (None, "mean") and not (is_integer(channel) and channel >= 0):
        raise DataError(f"channel must be an index from 0, or 'mean'; found {channel!r}")
    return sample_rate and int(sample_rate), int(channel) if is_integer(channel) else channel
