"""The entry point, which chooses the layout that a path stands for."""

import os
from collections.abc import Mapping, Sequence
from typing import Literal

from gpuloader._errors import DataError, naming
from gpuloader._saved.atomic import refuse_unfinished
from gpuloader._saved.container import is_safetensors
from gpuloader.sources._audio import library
from gpuloader.sources._cells import BadLine
from gpuloader.sources._columns import rows_of
from gpuloader.sources._kinds import holds_sound, is_array_file, is_audio_file, is_parquet_file
from gpuloader.sources._manifests import read_manifest
from gpuloader.sources._options import Options
from gpuloader.sources._paths import checked, files_at, samples_among
from gpuloader.sources._rows import Files, Rows
from gpuloader.sources._source import Source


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
    """Return a map-style dataset of dicts over array files, recordings, a manifest or Parquet files.

    The files are found now, and each is loaded, on the CPU, when its sample is asked for. The dataset keeps no file
    open, and can be pickled. Its `sample_rate` is the rate of its audio, or None if it decodes none.

    Args:
        path: What to read. A folder (searched recursively), a glob or one `.npy`, `.npz` or `.pt` file gives the
            fields `data` and `path`, in sorted order; an `.npz` or a saved dict gives its own names. A manifest (a
            pipe-separated filelist, TSV, CSV, JSON or JSON Lines, gzipped if its name ends in `.gz`) gives a field for
            each column. So do `.parquet` files, as one file, a glob or a folder.
        root: The folder from which relative paths in a manifest or a Parquet file start. Defaults to the folder of
            that file.
        names: A name for each of a manifest's columns, in place of its header if it has one.
        delimiter: The character between a manifest's cells. By default it is detected.
        encoding: The encoding of a manifest that has no byte-order mark. Defaults to UTF-8.
        allow_pickle: Whether to load array files that hold arbitrary Python objects. Such a file can run any code.
        files: Fields to add to a manifest's rows, each loaded from the path that the row's cells fill in, as in
            `{"audio": "wavs/{id}.wav"}`. The files are arrays or recordings.
        audio: Whether to decode recordings into the field `audio`, as float32 `[T]`: those in a folder, in a manifest's
            first column of recordings, or in Parquet cells of `{bytes, path}`. Passing `sample_rate`, `channel`, a
            unit in `segment` or a recording in `files` implies it.
        sample_rate: The rate to resample to, with soxr. Defaults to the rate that a Parquet file declares. With
            neither, all recordings must have one rate.
        channel: The channel to take, counted from 0, or `"mean"` to mix them. By default a recording must be mono.
        segment: The unit, `"seconds"` or `"samples"`, of the columns `start` (or `begin`, or `offset`) and `stop` (or
            `end`), which pick a part of each recording. `False` says that they pick none. A manifest with such a pair
            needs one of the three values. Without it, `offset` and `duration` are in seconds. SpeechBrain's
            `{file, start, stop}` cells are always in samples.

    Raises:
        DataError: Something is missing, damaged or ambiguous. The message gives the file, the line and the fix.
        ImportError: A library is missing: audio needs soundfile and soxr, and Parquet needs pyarrow.
    """
    given = locals().copy()
    path, options = os.fspath(given.pop("path")), Options.checked(**given)
    try:
        return _source(path, options)
    except BadLine as bad:
        raise DataError(f"{path}, {bad}") from None
    except OSError as error:
        raise DataError(f"{error.filename or path}: it cannot be read ({error.strerror}).") from None


def _source(path: str, options: Options) -> Source:
    if not os.path.exists(path) and not any(mark in path for mark in "*?["):
        raise DataError(f"{path}: there is no such file or folder.")
    files = files_at(path)
    # Arrays or recordings go before the Parquet files among them, unless an option cannot be meant for those.
    is_sample = is_audio_file if options.audio else is_array_file
    if any(map(is_parquet_file, files)) and (
        options.files or options.root is not None or not any(map(is_sample, files))
    ):
        options.refuse(path, "Parquet files", "names", "delimiter", "encoding")
        library("pyarrow.parquet")
        from gpuloader.sources._parquet import Parquet

        return Parquet(path, checked(path, filter(is_parquet_file, files)), options)
    is_recording = holds_sound(path) if options.audio else is_audio_file(path)
    if os.path.isdir(path) or not os.path.exists(path) or is_array_file(path) or is_recording:
        return Source(_folder_rows(path, files, options), options)
    with naming(path):
        refuse_unfinished(path)
    if is_safetensors(path):
        raise DataError(f"{path}: it is a safetensors file. If it is a saved dataset, use GPUDataset.load.")
    return Source(rows_of(read_manifest(path, options), options), options)


def _folder_rows(path: str, files: Sequence[str], options: Options) -> Rows:
    """Return a row for each recording, or for each array file, of a folder or a glob."""
    kind: Literal["audio", "array"] = "audio" if options.audio else "array"
    options.refuse(path, f"{kind} files", "root", "names", "delimiter", "encoding", "files", "segment")
    paths = samples_among(path, files, audio=options.audio)
    return Rows({"audio" if options.audio else "data": Files(kind, paths), "path": paths})
