"""The arguments that several commands share: where the data is, and how to read it."""

import argparse
import contextlib
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from gpuloader import _folders, sources
from gpuloader._dtypes import is_pcm
from gpuloader._errors import BadSample, DataError, unknown_name
from gpuloader._field import Field
from gpuloader._saved import parts
from gpuloader._saved.container import dtype_named, is_safetensors
from gpuloader._schema import casts, leaves, structure
from gpuloader.sources._datasets import Manifest

_PICTURES = (".png", ".svg", ".pdf")
PATH_HELP = "a folder or a quoted glob of .npy, .npz or .pt files, recordings or .parquet files, or a manifest"
_READ_OPTIONS = (
    "root",
    "names",
    "delimiter",
    "encoding",
    "allow_pickle",
    "files",
    "audio",
    "sample_rate",
    "channel",
    "segment",
)
_FIELD_OPTIONS = ("dtype", "storage_dtype", "axis")


def positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer below 2**31")
    return int(text)


def add_reading(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading files")
    group.add_argument("--root", metavar="FOLDER", help="where a manifest's relative paths start; default: its folder")
    group.add_argument("--names", type=_names, metavar="A,B", help="a name for each of a manifest's columns")
    group.add_argument("--delimiter", type=_delimiter, metavar="C", help="between cells, or 'tab'; default: detected")
    group.add_argument("--encoding", help="of a manifest; default: UTF-8")
    group.add_argument("--allow-pickle", action="store_true", help="load pickled objects, which can run any code")
    group.add_argument("--workers", type=_count, default=0, metavar="N", help="processes that read; default: none")
    group.add_argument(
        "--file",
        dest="files",
        type=_template,
        action="append",
        metavar="FIELD=TEMPLATE",
        help="add a field from the path that each row fills in, as in 'audio=wavs/{id}.wav'; may be repeated",
    )
    group = parser.add_argument_group("audio (a rate, a channel or a unit implies --audio)")
    group.add_argument("--audio", action="store_true", help="decode the recordings in a folder or a manifest")
    group.add_argument("--sample-rate", type=positive, metavar="HZ", help="resample; default: all must share one rate")
    group.add_argument("--channel", type=_channel, metavar="N|mean", help="from 0; default: there must be only one")
    group.add_argument(
        "--segment",
        type=_segment,
        metavar="seconds|samples|false",
        help="the unit of a manifest's columns start and stop; 'false' if they are no segments",
    )


def add_fields(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("fields (each option may be repeated)")
    for flag, kind, value, text in (
        ("--dtype", _dtype, "DTYPE", "convert to this; with no FIELD, all arrays of its kind, floats or integers"),
        ("--storage-dtype", _dtype, "DTYPE", "store as this, and widen in each batch; with no FIELD, all that can be"),
        ("--axis", _axis, "A[,B]", "the ragged axis, or two; with no FIELD, of every array; default: inferred"),
    ):
        group.add_argument(flag, type=kind, action="append", metavar=f"[FIELD=]{value}", help=text)


def read_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Those given, as arguments of `sources.read`."""
    options = {name: getattr(arguments, name) for name in _READ_OPTIONS if _is_given(arguments, name)}
    if "files" in options:
        options["files"] = dict(arguments.files)
        if len(options["files"]) < len(arguments.files):
            raise argparse.ArgumentError(None, "--file names a field twice")
    return options


def _is_given(arguments: argparse.Namespace, name: str) -> bool:
    value = getattr(arguments, name, None)
    return value is not None and (value is not False or name == "segment")  # Channel 0 is equal to False.


def refuse(
    arguments: argparse.Namespace, reason: str, names: Iterable[str] = (*_READ_OPTIONS, *_FIELD_OPTIONS)
) -> None:
    for name in names:
        if _is_given(arguments, name):
            raise argparse.ArgumentError(None, f"{_flag(name)} does not apply {reason}")


def open_path(arguments: argparse.Namespace, *, needs_audio: bool = True) -> Any:
    """A saved dataset, or a dataset over files. With `needs_audio`, it may not be the names of recordings alone."""
    path = arguments.path
    if is_safetensors(path if os.path.exists(path) else min(_folders.matches(path), default=path)):
        refuse(arguments, "to a saved dataset")
        return parts.open_saved(path)
    source = sources.read(arguments.path, **read_options(arguments))
    if needs_audio and (column := source._undecoded()) is not None:
        fix = " To keep their names, use GPUDataset(read(path)).save(out) in Python." * isinstance(source, Manifest)
        raise DataError(f"{path}: column {column!r} has recordings, which would not be decoded. Pass --audio.{fix}")
    return source


def flags_for(message: str, arguments: argparse.Namespace) -> list[str]:
    """This command's flags for the Python arguments that an error suggests."""
    suggested = re.findall(r"\b(\w+)=", message)
    return [_flag(name) for name in (*_READ_OPTIONS, *_FIELD_OPTIONS) if name in suggested and name in arguments]


def fields_of(source: Any, arguments: argparse.Namespace, part: range | None = None) -> dict[str, Field]:
    """The fields that the flags ask for. Sample 0 tells which arrays a flag with no field's name is for.

    A ragged array that comes with its own `<name>_lengths` adds none. All parts must get the same fields, so a
    `part` goes by its own first sample only if no flag depends on that.
    """
    unnamed = any(field is None for option in _FIELD_OPTIONS for field, _ in getattr(arguments, option) or [])
    sample = source[part[0] if part and not unnamed else 0]
    tree = structure.infer(sample)
    values = dict(zip(tree.leaf_names(), tree.flatten(sample, 0, []), strict=True))
    arrays = {name: dtype for name, value in values.items() if (dtype := _dtype_of_array(value))}
    options: dict[str, dict[str, Any]] = {name: {} for name in values}
    for option in _FIELD_OPTIONS:
        for field, value in sorted(getattr(arguments, option) or [], key=lambda each: each[0] is not None):
            if field is not None and field not in values:
                raise argparse.ArgumentError(None, f"{_flag(option)}: {unknown_name('field', field, values)}")
            for name in _suited(option, value, arrays) if field is None else [field]:
                options[name][option] = value
        arrays = {name: options[name].get("dtype", dtype) for name, dtype in arrays.items()}
    for name in arrays:
        # Only if it is ragged, since any `lengths` would make a sequence of an array that is padded already.
        if f"{name}_lengths" not in values:
            continue
        if "axis" in options[name]:
            options[name]["lengths"] = False
        elif shapes := _two_shapes(source, tree, name):
            options[name]["lengths"] = False
            axes = [axis for axis, sizes in enumerate(zip(*shapes, strict=False)) if sizes[0] != sizes[1]]
            if part and len(axes) == 1 and len(shapes[0]) == len(shapes[1]):  # Its own samples may be equally long.
                options[name]["axis"] = axes[0]
    return {name: Field(**each) for name, each in options.items() if each}


def _two_shapes(source: Any, tree: structure.Node, name: str) -> list[tuple[int, ...]]:
    """Reads until two shapes differ. There are none if the field is not ragged."""
    position, shapes = list(tree.leaf_names()).index(name), set()
    for index in range(len(source)):
        with contextlib.suppress(DataError, leaves.BadValue, BadSample):  # Reading reports it, with the sample's name.
            if (found := leaves.as_array(tree.flatten(source[index], index, [])[position])) is not None:
                shapes.add(tuple(found.bits.shape))
        if len(shapes) > 1:
            return list(shapes)
    return []


def _dtype_of_array(value: Any) -> torch.dtype | None:
    """None for a single number too: a duration or a speaker's number is small, and may need every bit."""
    try:
        found = leaves.as_array(value)
    except leaves.BadValue:  # Reading reports it, with the sample's name.
        return None
    return found.dtype if found is not None and found.bits.ndim else None


def _suited(option: str, value: Any, arrays: Mapping[str, torch.dtype]) -> list[str]:
    def suits(dtype: torch.dtype) -> bool:
        if option == "dtype":
            return _family(dtype) == _family(value)
        return option == "axis" or casts.is_narrower(value, dtype)

    if suited := [name for name, dtype in arrays.items() if suits(dtype)]:
        return suited
    found = ", ".join(f"{name!r} is {dtype}" for name, dtype in arrays.items()) or "there are none"
    fix = "Choose another, or name a field."
    if option == "storage_dtype" and any(is_pcm(value, dtype) for dtype in arrays.values()):
        fix = "To store floats as 16-bit audio, name the field: --storage-dtype FIELD=int16."
    raise DataError(f"{_flag(option)} {value} suits none of the arrays: {found}. {fix}")


def _family(dtype: torch.dtype) -> tuple[bool, ...]:
    return dtype.is_floating_point, dtype.is_complex, dtype == torch.bool


def _flag(name: str) -> str:
    return "--file" if name == "files" else "--" + name.replace("_", "-")


def _count(text: str) -> int:
    return 0 if text == "0" else positive(text)


def _names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(","))


def _delimiter(text: str) -> str:
    return "\t" if text in ("tab", r"\t") else text


def _template(text: str) -> tuple[str, str]:
    field, _, template = text.partition("=")
    if not field or not template:
        raise argparse.ArgumentTypeError(f"{text!r} is not FIELD=TEMPLATE, such as 'audio=wavs/{{id}}.wav'")
    return field, template


def _channel(text: str) -> int | str:
    if text != "mean" and not re.fullmatch(r"[0-9]{1,4}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a channel's index, from 0, or 'mean'")
    return text if text == "mean" else int(text)


def _segment(text: str) -> str | bool:
    if text.lower() not in ("seconds", "samples", "false"):
        raise argparse.ArgumentTypeError(f"{text!r} is not 'seconds', 'samples' or 'false'")
    return text.lower() != "false" and text.lower()


def _dtype(text: str) -> tuple[str | None, torch.dtype]:
    field, _, name = text.rpartition("=")
    try:
        return field or None, dtype_named(name.removeprefix("torch."))
    except DataError:
        raise argparse.ArgumentTypeError(f"{name!r} is not a dtype such as float16, bfloat16 or int16") from None


def _axis(text: str) -> tuple[str | None, int | tuple[int, ...]]:
    field, _, value = text.rpartition("=")
    if not re.fullmatch(r"-?\d{1,2}(,-?\d{1,2})?", value):
        raise argparse.ArgumentTypeError(f"{value!r} is not an axis such as 0, or two such as 0,1")
    axes = tuple(map(int, value.split(",")))
    return field or None, axes if len(axes) == 2 else axes[0]


def picture(path: str) -> str:
    """Checked before the data is read, which may take long."""
    if not path.lower().endswith(_PICTURES):
        raise argparse.ArgumentTypeError(f"{path!r} must end in one of {', '.join(_PICTURES)}")
    if not os.path.isdir(os.path.dirname(path) or "."):
        raise argparse.ArgumentTypeError(f"the folder of {path!r} does not exist")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise argparse.ArgumentTypeError("drawing needs matplotlib: run `pip install matplotlib`") from None
    return path
