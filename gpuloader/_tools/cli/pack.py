"""`gpuloader pack`."""

import argparse
import contextvars
import functools
import json
import os
import re

from torch.utils.data import Subset

from gpuloader._errors import DataError, naming
from gpuloader._saved import packing, parts
from gpuloader._saved.description import MAX_PARTS, Part
from gpuloader._saved.file import Saved, SavedFile
from gpuloader._text import counted, plain, size
from gpuloader._tools.cli import options
from gpuloader._tools.cli.fields import fields_of
from gpuloader.sources._opening import hides_progress
from gpuloader.sources._paths import listing
from gpuloader.sources._read import skip_bad_among

SUMMARY = "Pack a folder or a manifest into one file for GPUDataset.load. It may be larger than memory."
EXAMPLE = "gpuloader pack mels/ mels.safetensors --storage-dtype float16 --workers 2"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help=options.PATH_HELP)
    parser.add_argument("out", metavar="OUT", help="the file to write, by custom a .safetensors")
    parser.add_argument("--force", action="store_true", help="replace OUT if it exists")
    parser.add_argument(
        "--part",
        type=_part,
        metavar="I/N|auto",
        help="pack only part I, from 0, of N, and number OUT; 'auto' takes them from RANK and WORLD_SIZE",
    )
    parser.add_argument("--progress", action=argparse.BooleanOptionalAction, help="default: only on a terminal")
    options.add_reading(parser)
    options.add_fields(parser)


def run(arguments: argparse.Namespace) -> int:
    return contextvars.copy_context().run(_pack, arguments)


def _pack(arguments: argparse.Namespace) -> int:
    hides_progress.set(None if arguments.progress is None else not arguments.progress)
    path, out = arguments.path, arguments.out
    out = out if arguments.part is None else parts.name_of(out, *arguments.part)
    if os.path.isfile(out) and os.path.exists(path) and os.path.samefile(path, out):
        raise DataError(f"{out}: it is what would be packed. Give OUT another name.")
    if os.path.isfile(out) and not arguments.force:
        raise DataError(f"{out}: it exists already. Pass --force to replace it.")
    reading = options.read_options(arguments)
    # An index holds the bad rows of the whole source, so that no part needs to look for them.
    checks_part = arguments.part is not None and "skip_bad" in reading and "index" not in reading
    source = options.open_path(arguments, keeps_bad=checks_part)
    if isinstance(source, Saved):
        raise DataError(f"{path}: it is packed already. To change it, use GPUDataset.load(path, fields).save(out).")
    # A worker would have to copy a whole token stream to hand it over, and has nothing to decode.
    workers = arguments.workers if source._sequences == list(source._audio) else 0
    pack = functools.partial(packing.pack, overwrite=arguments.force, num_workers=workers, progress=arguments.progress)
    if arguments.part is None:
        pack(source, out, fields_of(source, arguments))
    else:
        number, count = arguments.part
        own = range(len(source) * number // count, len(source) * (number + 1) // count)
        facts = {"samples": len(source), "sample_rate": source.sample_rate}
        facts |= {"channel": reading.get("channel"), parts.LISTING: source._digest()}
        if checks_part:  # The facts are those of all rows, on which the parts agree.
            skip_bad_among(f"{path}, part {number}/{count}", source, own)
            own = own[: len(own) - len(source.skipped)]
        part = Part(number, count, {name: fact for name, fact in facts.items() if fact is not None}, {})
        fields = fields_of(source, arguments, own) if own else {}
        with naming(f"part {number}/{count}, whose sample 0 is the source's sample {own.start}"):
            pack(Subset(source, own), out, fields, part=part)
    packed = SavedFile.open(out)
    samples, names, nbytes = packed.description.samples, list(packed.columns), packed.nbytes
    if arguments.json:
        skipped = {"skipped": [each._asdict() for each in source.skipped]} if "skip_bad" in reading else {}
        print(json.dumps({"path": out, "samples": samples, "fields": names, "nbytes": nbytes} | skipped, indent=2))
    else:
        print(f"Packed {counted(samples, 'sample')} with the fields {names} into {plain(out)} ({size(nbytes)}).")
        if source.skipped:
            print(listing([plain(f"{each.file}: {each.cause}") for each in source.skipped], "row", "left out as bad"))
        if arguments.part is None:
            print(f"Load it with GPUDataset.load({out!r}).")
        else:
            print(f"Load all parts with GPUDataset.load({parts.pattern_for(arguments.out, arguments.part[1])!r}).")
    return 0


def _part(text: str) -> tuple[int, int]:
    if text == "auto":
        if not {"RANK", "WORLD_SIZE"} <= os.environ.keys():
            raise argparse.ArgumentTypeError("'auto' needs RANK and WORLD_SIZE, which torchrun sets. Or give I/N")
        text = f"{os.environ['RANK']}/{os.environ['WORLD_SIZE']}"
    found = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
    if found is None or not int(found[1]) < int(found[2]) <= MAX_PARTS:
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N, with I from 0 to N - 1 and N at most {MAX_PARTS:,}")
    return int(found[1]), int(found[2])
