"""The entry point, which chooses the layout that a path stands for."""

import dataclasses
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from gpuloader._errors import DataError, naming
from gpuloader._saved.atomic import refuse_unfinished
from gpuloader._saved.container import is_safetensors
from gpuloader._text import plain
from gpuloader.sources import _index, _kaldi, _lhotse, _tokens, _webdataset
from gpuloader.sources._audio import library
from gpuloader.sources._cells import BadLine
from gpuloader.sources._checking import SKIP_ADVICE
from gpuloader.sources._columns import rows_of
from gpuloader.sources._kinds import holds_sound, is_array_file, is_audio_file, is_parquet_file, is_tar_file
from gpuloader.sources._manifests import read_manifest
from gpuloader.sources._options import Options, paths_in
from gpuloader.sources._paths import checked, listing, samples_among
from gpuloader.sources._rows import Files, Kind, Rows, chosen
from gpuloader.sources._shards import files_in
from gpuloader.sources._source import Source

_LAYOUTS: Sequence[Callable[[str, Sequence[str], Options], Rows | None]] = (
    _tokens.rows_in,
    _kaldi.rows_in,
    _lhotse.rows_in,
    _webdataset.rows_in,
)
"""Each is given the path, the files that it stands for and the options, and returns None if they are not its kind."""


def read(
    path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    root: str | os.PathLike[str] | None = None,
    names: Sequence[str] | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    allow_pickle: bool = False,
    files: Mapping[str, str | os.PathLike[str]] | None = None,
    audio: bool = False,
    sample_rate: int | None = None,
    channel: int | Literal["mean", "all"] | None = None,
    segment: Literal["seconds", "samples", False] | None = None,
    tars: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
    dtype: Any = None,
    separator: int | None = None,
    index: str | os.PathLike[str] | None = None,
    skip_bad: bool = False,
    columns: Sequence[str] | None = None,
) -> Source:
    """Return a map-style dataset of dicts over array files, recordings, a manifest, tar shards or Parquet files.

    The files are found now, and each is loaded, on the CPU, when its sample is asked for. The dataset can be pickled.
    Its `sample_rate` is the rate of its audio, `lengths_of(field)` and `values_of(field)` give every sample's length
    or value without decoding, and `skipped` lists the rows that `skip_bad` left out.

    Args:
        path: What to read. A folder (searched recursively), a glob or one `.npy`, `.npz` or `.pt` file gives the
            fields `data` and `path`, in sorted order; an `.npz` or a saved dict gives its own names. A manifest (a
            pipe-separated filelist, TSV, CSV, JSON or JSON Lines, gzipped if its name ends in `.gz`) gives a field for
            each column. So do `.parquet` files, as one file, a glob or a folder. WebDataset's tar shards may also be a
            list, or a pattern such as `"train-{000..127}.tar"`. Lhotse's cuts, a Shar folder and a Kaldi data folder
            give `id`, `audio`, and `text`, `speaker` and `language` where they have them. Token streams, as a `.bin`
            file, a Megatron `.idx` or a glob of them, give `tokens`.
        root: The folder from which relative paths in a manifest or a Parquet file start. Defaults to the folder of
            that file, or to the working folder for cuts and Kaldi folders. With `tars`, it is a folder inside them.
        names: A name for each of a manifest's columns, in place of its header if it has one.
        delimiter: The character between a manifest's cells. By default it is detected.
        encoding: The encoding of a manifest that has no byte-order mark. Defaults to UTF-8.
        allow_pickle: Whether to load array files that hold arbitrary Python objects. Such a file can run any code.
        files: Fields to add to a manifest's rows, each loaded from the path that the row's cells fill in, as in
            `{"audio": "wavs/{id}.wav"}`. The files are arrays or recordings.
        audio: Whether to decode recordings into the field `audio`, as float32 `[T]`: those in a folder or in tar
            shards, in a manifest's first column of recordings, or in Parquet cells of `{bytes, path}`. Passing
            `sample_rate`, `channel`, a unit in `segment` or a recording in `files` implies it.
        sample_rate: The rate to resample to, with soxr. Defaults to the rate that a Parquet file declares. With
            neither, all recordings must have one rate.
        channel: The channel to take, counted from 0, `"mean"` to mix them, or `"all"` for waveforms of `[C, T]`. By
            default a recording must be mono.
        segment: The unit, `"seconds"` or `"samples"`, of the columns `start` (or `begin`, or `offset`) and `stop` (or
            `end`), which pick a part of each recording. `False` says that they pick none. A manifest with such a pair
            needs one of the three values. Without it, `offset` and `duration` are in seconds. SpeechBrain's
            `{file, start, stop}` cells are always in samples.
        tars: The tars whose members a manifest names, as one, a folder, a glob, a list or a pattern.
        dtype: The integer type of the tokens in a bare `.bin` file, such as `"uint16"`, or numpy's or torch's dtype.
        separator: The token that ends each document of a `.bin` file, or that starts each if the file has llm.c's
            header. Each document is then a sample. By default the whole file is one.
        index: A file in which to keep what listing found, so that later calls open it at once. It is made again if a
            file or an option has changed. Many processes may ask for it at the same time.
        skip_bad: Whether to load every file now, and leave out the rows whose file is missing or does not decode.
            It is an error if over half are bad.
        columns: The fields that samples are to have. No other is read or checked, but columns that name a wanted file
            or pick its segment still do so.

    Raises:
        DataError: Something is missing, damaged or ambiguous. The message gives the file, the line and the fix.
        ImportError: A library is missing: audio needs soundfile and soxr, and Parquet needs pyarrow.
    """
    given = locals().copy()
    return open_source(paths_in("path", given.pop("path")), Options.checked(**given))


def open_source(paths: Sequence[str], options: Options, *, checks: bool = True) -> Source:
    """Do what `read` does. Without `checks`, bad rows stay in, for a caller that checks only some of them."""
    path = paths[0]
    try:
        files, tars = files_in(paths), list(filter(is_tar_file, files_in(options.tars or ())))
        if options.tars and not tars:
            raise DataError(f"tars= stands for no .tar, .tar.gz or .tgz file: {options.tars[0]}")
        others = {each for each in files if not is_tar_file(each)} if len(paths) > 1 else set()
        if other := next((each for each in paths if each in others or len(others) == len(files) > 0), None):
            raise DataError(f"{other}: only tars can be given as a list. Give other files as a folder or a glob.")
        if options.index is not None and checks:
            source = _indexed(path, files, tars, options, options.index)
        else:
            source = _listed(path, files, tars, options)
            _settle(path, source, checks=checks)
    except BadLine as bad:
        raise DataError(f"{path}, {bad}") from None
    except OSError as error:
        raise DataError(f"{error.filename or path}: it cannot be read ({error.strerror}).") from None
    if skipped := source.skipped:
        counts = f"{len(skipped):,} of {len(source) + len(skipped):,} rows"
        print(f"gpuloader: skipped {counts} of {plain(path)} as bad; source.skipped lists them.", file=sys.stderr)
    return source


def _settle(path: str, source: Source, *, checks: bool = True) -> None:
    """Refuse a listed source's bad rows or, with `skip_bad`, find them all and leave them out."""
    bad, skip_bad = source._rows.bad, source._options.skip_bad
    if bad and not skip_bad:
        raise DataError(f"{path}: {listing([': '.join(bad[row]) for row in sorted(bad)], 'row', 'bad')}\n{SKIP_ADVICE}")
    source._choose_decoder()
    if skip_bad and checks:
        skip_bad_among(path, source, range(len(source)))


def skip_bad_among(path: str, source: Source, rows: range) -> None:
    """Load the files of these rows, and leave out the bad ones. The source must have skipped none yet."""
    findings = source._check(rows)
    if 2 * len(findings.skipped) > len(rows):
        causes = listing([f"{each.file}: {each.cause}" for each in findings.skipped], "row", "bad")
        raise DataError(f"{path}: of {len(rows):,}, {causes}\nskip_bad=True leaves out at most half. Mend the cause.")
    source._adopt(findings)


def _indexed(path: str, files: Sequence[str], tars: Sequence[str], options: Options, at: str) -> Source:
    """Return the source from the index `at` a path, which is made first if it is missing or out of date."""
    files = _index.without_indexes(files, at)
    key = _index.key_of([*files, *tars], options)

    def current() -> _index.Index | None:
        index = _index.load(at, key, os.getcwd())
        return index if index is not None and index.named == _index.named_in(index.rows) else None

    if (index := current()) is None:
        with _index.making(at):
            if (index := current()) is None:  # Another process may have made it meanwhile.
                source = _listed(path, files, tars, options)
                named = _index.named_in(source._rows)
                _settle(path, source)
                for field in source._audio:
                    source._lengths(field)
                    if options.channel == "all":
                        source._channels(field)
                _index.write(at, _index.Index(source._rows, source._findings, key, named), source._count)
                # The mapped file takes the place of the arrays, since all processes of a machine have it in common.
                if (index := _index.load(at, key, os.getcwd(), verify=False)) is None:
                    return source
    source = Source(index.rows, options) if index.rows.columns else _listed(path, files, tars, options)
    source._adopt(index.findings)
    source._choose_decoder()
    source._index_hashes = key, index.named
    return source


def _listed(path: str, files: Sequence[str], tars: Sequence[str], options: Options) -> Source:
    """Return the source of the layout that `path` has, with every row in it and no rate settled."""

    def source_of(rows: Rows) -> Source:
        return Source(dataclasses.replace(rows, columns=chosen(path, rows.columns, options)), options)

    for layout in _LAYOUTS:
        if (rows := layout(path, files, options)) is not None:
            return source_of(rows)
    # Arrays or recordings go before the Parquet files among them, unless an option cannot be meant for those.
    is_sample = is_audio_file if options.audio else is_array_file
    if any(map(is_parquet_file, files)) and (
        options.files or options.root is not None or not any(map(is_sample, files))
    ):
        options.refuse(path, "Parquet files", "names", "delimiter", "encoding", "tars")
        library("pyarrow.parquet")
        from gpuloader.sources._parquet import Parquet

        return Parquet(path, checked(path, filter(is_parquet_file, files)), options)
    is_recording = holds_sound(path) if options.audio else is_audio_file(path)
    if os.path.isdir(path) or not os.path.exists(path) or is_array_file(path) or is_recording:
        return source_of(_folder_rows(path, files, options))
    with naming(path):
        refuse_unfinished(path)
    if is_safetensors(path):
        raise DataError(f"{path}: it is a safetensors file. If it is a saved dataset, use GPUDataset.load.")
    return source_of(rows_of(read_manifest(path, options), options, tars))


def _folder_rows(path: str, files: Sequence[str], options: Options) -> Rows:
    """Return a row for each recording, or for each array file, of a folder or a glob."""
    kind: Kind = "audio" if options.audio else "array"
    options.refuse(path, f"{kind} files", "root", "names", "delimiter", "encoding", "files", "segment", "tars")
    paths = samples_among(path, files, audio=options.audio, skip_bad=options.skip_bad)
    return Rows({"audio" if options.audio else "data": Files(kind, paths), "path": paths})
