"""The options of `read`, checked once and handed to every layout."""

import dataclasses
import numbers
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from gpuloader._errors import DataError
from gpuloader.sources._audio import HIGHEST_RATE, Channel

Unit = Literal["seconds", "samples", False] | None
"""The option `segment`."""


@dataclasses.dataclass
class Options:
    """The keyword arguments of `read`, which describes them. `audio` is True if another option implies it."""

    root: str | None
    names: Sequence[str] | None
    delimiter: str | None
    encoding: str | None
    allow_pickle: bool
    files: Mapping[str, str]
    audio: bool
    sample_rate: int | None
    channel: Channel
    segment: Unit

    @classmethod
    def checked(cls, **given: Any) -> "Options":
        options = cls(**given)
        _check_text_options(options.names, options.delimiter, options.encoding)
        _check_audio_options(options.audio, options.sample_rate, options.channel, options.segment)
        options.root = None if options.root is None else os.fspath(options.root)
        options.files = _templates(options.files)
        options.audio |= options.sample_rate is not None or options.channel is not None or bool(options.segment)
        options.sample_rate = options.sample_rate and int(options.sample_rate)
        options.channel = int(given["channel"]) if _is_integer(options.channel) else options.channel
        return options

    def refuse(self, path: str, kind: str, *names: str) -> None:
        """Raise `DataError` if any of the named options was given, since it would be ignored for `kind`."""
        for name in names:
            if getattr(self, name) not in (None, False, {}):
                raise DataError(f"{path}: {name}= does not apply to {kind}. Leave it out, or give a manifest.")


def _is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _check_text_options(names: Any, delimiter: Any, encoding: Any) -> None:
    if names is not None:
        if isinstance(names, str) or not all(isinstance(name, str) and name for name in names):
            raise DataError(f"names must be a sequence of strings, such as ('mel', 'text'); found {names!r}")
        if len(set(names)) < len(names):
            raise DataError(f"names must all differ; found {names!r}")
    if delimiter is not None and (not isinstance(delimiter, str) or len(delimiter) != 1 or delimiter in '"\r\n'):
        raise DataError(f"delimiter must be one character, and not a quote or a line break; found {delimiter!r}")
    try:
        "".encode("utf-8" if encoding is None else encoding)
    except LookupError:
        raise DataError(f"unknown encoding {encoding!r}. Use one of Python's, such as 'cp1252'.") from None


def _check_audio_options(audio: Any, sample_rate: Any, channel: Any, segment: Any) -> None:
    if not isinstance(audio, bool):
        raise DataError(f"audio must be True or False; found {audio!r}. To choose a column, use files=.")
    if sample_rate is not None and not (_is_integer(sample_rate) and 0 < sample_rate <= HIGHEST_RATE):
        raise DataError(f"sample_rate must be an integer from 1 to {HIGHEST_RATE:,}, in Hz; found {sample_rate!r}")
    if channel not in (None, "mean") and not (_is_integer(channel) and channel >= 0):
        raise DataError(f"channel must be an index from 0, or 'mean'; found {channel!r}")
    if segment is not None and segment is not False and segment not in ("seconds", "samples"):
        raise DataError(f"segment must be 'seconds', 'samples' or False; found {segment!r}")


def _templates(files: Any) -> dict[str, str]:
    if files is None:
        return {}
    if not isinstance(files, Mapping) or not all(
        isinstance(field, str) and field and isinstance(path, str | os.PathLike) for field, path in files.items()
    ):
        raise DataError(f"files must map fields to paths, as in {{'audio': 'wavs/{{id}}.wav'}}; found {files!r}")
    return {field: os.fspath(path) for field, path in files.items()}
