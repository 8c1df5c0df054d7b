"""The options of `read`, checked once and handed to every layout."""

import dataclasses
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal

from gpuloader._errors import DataError, unknown_name
from gpuloader._field import is_integral
from gpuloader.sources._audio import HIGHEST_RATE, Channel

Unit = Literal["seconds", "samples", False] | None
"""The option `segment`."""


@dataclasses.dataclass
class Options:
    """The keyword arguments of `read`, which describes them. `audio` is True if another option implies it."""

    root: str | None = None
    names: Sequence[str] | None = None
    delimiter: str | None = None
    encoding: str | None = None
    allow_pickle: bool = False
    files: Mapping[str, str] = dataclasses.field(default_factory=dict)
    audio: bool = False
    sample_rate: int | None = None
    channel: Channel = None
    segment: Unit = None
    tars: Sequence[str] | None = None
    dtype: str | None = None
    separator: int | None = None
    index: str | None = None
    skip_bad: bool = False
    columns: Sequence[str] | None = None

    @classmethod
    def checked(cls, **given: Any) -> "Options":
        options = cls(**given)
        options.names, options.columns = _names("names", options.names), _names("columns", options.columns)
        _check_text_options(options.delimiter, options.encoding)
        _check_audio_options(options.audio, options.sample_rate, options.channel, options.segment)
        options.root = None if options.root is None else os.fspath(options.root)
        options.tars = None if options.tars is None else paths_in("tars", options.tars)
        if not isinstance(options.index, str | os.PathLike | None) or options.index == "":
            raise DataError(f"index must be the path of a file to keep the listing in; found {options.index!r}")
        options.index = options.index and os.fspath(options.index)
        if not isinstance(options.skip_bad, bool):
            raise DataError(f"skip_bad must be True or False; found {options.skip_bad!r}")
        options.dtype, options.separator = _token_options(options.dtype, options.separator)
        options.files = _templates(options.files)
        options.audio |= options.sample_rate is not None or options.channel is not None or bool(options.segment)
        options.sample_rate = options.sample_rate and int(options.sample_rate)
        options.channel = int(given["channel"]) if is_integral(options.channel) else options.channel
        return options

    def wants(self, field: str) -> bool:
        return self.columns is None or field in self.columns

    def check_columns(self, place: str, fields: Collection[str], recordings: Collection[str] = ()) -> None:
        """Raise `DataError` if `columns` has a name not in `fields`, or leaves out audio that was asked for."""
        if unknown := [name for name in self.columns or () if name not in fields]:
            raise DataError(f"{place}: columns= has an {unknown_name('field', unknown[0], fields)}")
        if self.audio and recordings and not any(map(self.wants, recordings)):
            fix = f"Add {next(iter(recordings))!r} to it, or leave the options for audio out."
            raise DataError(f"{place}: columns= leaves out the recordings. {fix}")

    def refuse(self, path: str, kind: str, *names: str) -> None:
        """Raise `DataError` if any of the named options was given, since it would be ignored for `kind`."""
        for name in names:
            if getattr(self, name) not in (None, False, {}):
                raise DataError(f"{path}: {name}= does not apply to {kind}. Leave it out, or give a manifest.")


def paths_in(option: str, given: Any) -> list[str]:
    """Return an argument that is one path or several as a list."""
    paths = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise DataError(f"{option} must be a path, or a list of the paths of tars; found {given!r:.200}")
    return list(map(os.fspath, paths))


def _names(option: str, given: Any) -> list[str] | None:
    if given is None:
        return None
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else []
    if not names or not all(isinstance(name, str) and name for name in names):
        raise DataError(f"{option} must be a sequence of strings, such as ('mel', 'text'); found {given!r}")
    if len(set(names)) < len(names):
        raise DataError(f"{option} must all differ; found {given!r}")
    return names


def _check_text_options(delimiter: Any, encoding: Any) -> None:
    if delimiter is not None and (not isinstance(delimiter, str) or len(delimiter) != 1 or delimiter in '"\r\n'):
        raise DataError(f"delimiter must be one character, and not a quote or a line break; found {delimiter!r}")
    try:
        "".encode("utf-8" if encoding is None else encoding)
    except LookupError:
        raise DataError(f"unknown encoding {encoding!r}. Use one of Python's, such as 'cp1252'.") from None


def _check_audio_options(audio: Any, sample_rate: Any, channel: Any, segment: Any) -> None:
    if not isinstance(audio, bool):
        raise DataError(f"audio must be True or False; found {audio!r}. To choose a column, use files=.")
    if sample_rate is not None and not (is_integral(sample_rate) and 0 < sample_rate <= HIGHEST_RATE):
        raise DataError(f"sample_rate must be an integer from 1 to {HIGHEST_RATE:,}, in Hz; found {sample_rate!r}")
    if channel not in (None, "mean", "all") and not (is_integral(channel) and channel >= 0):
        raise DataError(f"channel must be an index from 0, or 'mean' or 'all'; found {channel!r}")
    if segment is not None and segment is not False and segment not in ("seconds", "samples"):
        raise DataError(f"segment must be 'seconds', 'samples' or False; found {segment!r}")


def _token_options(dtype: Any, separator: Any) -> tuple[str | None, int | None]:
    """Return the name of a dtype of numpy's or torch's, and the separator as an int."""
    name = None if dtype is None else getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    if name is not None and not re.fullmatch("u?int(8|16|32|64)", name):
        raise DataError(f"dtype must be an integer type, such as 'uint16' or 'int32'; found {dtype!r}")
    if separator is not None and not (is_integral(separator) and abs(separator) < 2**63):
        raise DataError(f"separator must be the token between documents, such as 50256; found {separator!r}")
    return name, None if separator is None else int(separator)


def _templates(files: Any) -> dict[str, str]:
    if files is None:
        return {}
    if not isinstance(files, Mapping) or not all(
        isinstance(field, str) and field and isinstance(path, str | os.PathLike) for field, path in files.items()
    ):
        raise DataError(f"files must map fields to paths, as in {{'audio': 'wavs/{{id}}.wav'}}; found {files!r}")
    return {field: os.fspath(path) for field, path in files.items()}
