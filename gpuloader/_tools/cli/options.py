"""The flags that several commands take: where the data is, how to read it, and the options of its fields."""

import argparse
import os
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from gpuloader import _folders
from gpuloader._errors import DataError
from gpuloader._saved import parts
from gpuloader._saved.container import dtype_named, is_safetensors
from gpuloader.sources._options import Options
from gpuloader.sources._read import open_source

PATH_HELP = (
    "a folder or a quoted glob of .npy, .npz or .pt files, recordings or .parquet files, a manifest, or a corpus"
)
_PICTURES = (".png", ".svg", ".pdf")


def _matching(pattern: str, wanted: str) -> Callable[[str], Any]:
    """Make an argument's type that takes text matching `pattern`. Digits give an int, and `false` gives False."""

    def parse(text: str) -> Any:
        if not re.fullmatch(pattern, word := text.lower()):
            raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")
        return int(word) if word.isdecimal() else word != "false" and word

    return parse


_count = _matching("[0-9]{1,9}", "a whole number")
_channel = _matching("[0-9]{1,4}|mean|all", "a channel's index, from 0, or 'mean' or 'all'")
_segment = _matching("seconds|samples|false", "'seconds', 'samples' or 'false'")


def positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer below 2**31")
    return int(text)


def _names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(","))


def _delimiter(text: str) -> str:
    return "\t" if text in ("tab", r"\t") else text


def _template(text: str) -> tuple[str, str]:
    field, _, template = text.partition("=")
    if not field or not template:
        raise argparse.ArgumentTypeError(f"{text!r} is not FIELD=TEMPLATE, such as 'audio=wavs/{{id}}.wav'")
    return field, template


def _dtype(text: str) -> torch.dtype:
    try:
        return dtype_named(text.removeprefix("torch."))
    except DataError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a dtype such as float16, bfloat16 or int16") from None


def _axis(text: str) -> int | tuple[int, ...]:
    if not re.fullmatch(r"-?\d{1,2}(,-?\d{1,2})?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not an axis such as 0, or two such as 0,1")
    return tuple(map(int, text.split(","))) if "," in text else int(text)


def _for_a_field(parse: Callable[[str], Any]) -> Callable[[str], tuple[str | None, Any]]:
    """Make the type of `[FIELD=]VALUE` from that of `VALUE`."""
    return lambda text: (text.rpartition("=")[0] or None, parse(text.rpartition("=")[2]))


class Flag(NamedTuple):
    """A flag that stands for an argument in Python. It may be repeated if its `metavar` names a FIELD."""

    name: str
    parse: Callable[[str], Any] | None
    """None for a switch, which takes no value."""
    metavar: str
    help: str

    def value_in(self, arguments: argparse.Namespace) -> Any:
        """Return what was given for this flag, or None."""
        return getattr(arguments, self.name, None)


READING = {
    "root": Flag("--root", str, "FOLDER", "where a manifest's relative paths start; default: its folder"),
    "names": Flag("--names", _names, "A,B", "a name for each of a manifest's columns"),
    "delimiter": Flag("--delimiter", _delimiter, "C", "the character between cells, or 'tab'; default: detected"),
    "encoding": Flag("--encoding", str, "NAME", "a manifest's text encoding; default: UTF-8"),
    "allow_pickle": Flag("--allow-pickle", None, "", "load pickled objects, which can run any code"),
    "files": Flag("--file", _template, "FIELD=TEMPLATE", "add a field, as in 'audio=wavs/{id}.wav'; may be repeated"),
    "audio": Flag("--audio", None, "", "decode recordings; a rate, a channel or a segment's unit implies this"),
    "sample_rate": Flag("--sample-rate", positive, "HZ", "resample to this rate; default: all must have one rate"),
    "channel": Flag("--channel", _channel, "N|mean|all", "take channel N, from 0, or mix or keep all; default: mono"),
    "segment": Flag("--segment", _segment, "seconds|samples|false", "the unit of the columns start and stop, if any"),
    "tars": Flag("--tars", str, "PATH", "the tars whose members a manifest names: one, a folder, a glob or a pattern"),
    "dtype": Flag("--token-dtype", str, "DTYPE", "the integer type of a bare .bin file's tokens, such as uint16"),
    "separator": Flag("--separator", _count, "TOKEN", "split a .bin file into documents at this token"),
    "index": Flag("--index", str, "FILE", "keep the listing in this file, to open it at once the next time"),
    "skip_bad": Flag("--skip-bad", None, "", "leave out rows whose file is missing or does not decode"),
    "columns": Flag("--columns", _names, "A,B", "read and check only these fields"),
}
"""The flag for each argument of `sources.read`."""
FIELDS = {
    "dtype": Flag("--dtype", _for_a_field(_dtype), "[FIELD=]DTYPE", "convert floats, or integers, to this dtype"),
    "storage_dtype": Flag("--storage-dtype", _for_a_field(_dtype), "[FIELD=]DTYPE", "store arrays in a narrower dtype"),
    "axis": Flag("--axis", _for_a_field(_axis), "[FIELD=]A[,B]", "the ragged axis, or the two; default: inferred"),
}
"""The flag for each option of `Field` that a command can set."""


def add_reading(parser: argparse.ArgumentParser) -> None:
    group = _add_group(parser, "reading files", READING.values())
    group.add_argument("--workers", type=_count, default=0, metavar="N", help="read in N worker processes")


def add_fields(parser: argparse.ArgumentParser) -> None:
    _add_group(parser, "fields (each may be repeated; with no FIELD, it is for every array it suits)", FIELDS.values())


def _add_group(parser: argparse.ArgumentParser, title: str, flags: Iterable[Flag]) -> Any:
    group = parser.add_argument_group(title)
    for name, parse, metavar, text in flags:
        if parse is None:
            group.add_argument(name, dest=name, action="store_true", default=None, help=text)
        else:
            action = "append" if "FIELD=" in metavar else "store"
            group.add_argument(name, dest=name, action=action, type=parse, metavar=metavar, help=text)
    return group


def read_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the arguments of `sources.read` that were given as flags."""
    options = {name: value for name, flag in READING.items() if (value := flag.value_in(arguments)) is not None}
    if templates := options.get("files"):
        options["files"] = dict(templates)
        if len(options["files"]) < len(templates):
            raise argparse.ArgumentError(None, "--file names a field twice")
    return options


def refuse_flags(arguments: argparse.Namespace, reason: str) -> None:
    """Raise a usage error if any flag about reading or fields was given."""
    for flag in (*READING.values(), *FIELDS.values()):
        if flag.value_in(arguments) is not None:
            raise argparse.ArgumentError(None, f"{flag.name} does not apply {reason}")


def flags_for(message: str, arguments: argparse.Namespace) -> list[str]:
    """Return this command's flags for the Python arguments that an error's message suggests."""
    suggested, flags = re.findall(r"\b(\w+)=", message), (*READING.items(), *FIELDS.items())
    return [flag.name for name, flag in flags if name in suggested and flag.name in arguments]


def open_path(arguments: argparse.Namespace, *, needs_audio: bool = True, keeps_bad: bool = False) -> Any:
    """Open PATH as a saved dataset or a source.

    With `needs_audio`, refuse a source that would only name its recordings. With `keeps_bad`, bad rows are neither
    refused nor looked for, and the caller leaves them out.
    """
    path = arguments.path
    if is_safetensors(path if os.path.exists(path) else min(_folders.matches(path), default=path)):
        refuse_flags(arguments, "to a saved dataset")
        return parts.open_saved(path)
    options = Options.checked(**read_options(arguments) | ({"skip_bad": True} if keeps_bad else {}))
    source = open_source([path], options, checks=not keeps_bad)
    if needs_audio and (column := source._undecoded()) is not None:
        raise DataError(
            f"{path}: column {column!r} has recordings, which would not be decoded. Pass --audio. "
            "To keep them undecoded, use GPUDataset(read(path)) in Python."
        )
    return source


def picture(path: str, suffixes: tuple[str, ...] = _PICTURES) -> str:
    """Check the name of a file to draw in. That happens before the data is read, which may take long."""
    if not path.lower().endswith(suffixes):
        raise argparse.ArgumentTypeError(f"{path!r} must end in one of {', '.join(suffixes)}")
    if not os.path.isdir(os.path.dirname(path) or "."):
        raise argparse.ArgumentTypeError(f"the folder of {path!r} does not exist")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise argparse.ArgumentTypeError("drawing needs matplotlib: run `pip install matplotlib`") from None
    return path
