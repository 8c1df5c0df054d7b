"""`gpuloader pack`."""

import argparse
import json
import os

from gpuloader._errors import DataError
from gpuloader._saved import packing
from gpuloader._saved.file import SavedFile
from gpuloader._text import counted, plain, size
from gpuloader._tools.cli import options

SUMMARY = "Pack a folder or a manifest into one file for GPUDataset.load. It may be larger than memory."
EXAMPLE = "gpuloader pack mels/ mels.safetensors --storage-dtype float16 --workers 2"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help=options.PATH_HELP)
    parser.add_argument("out", metavar="OUT", help="the file to write, by custom a .safetensors")
    parser.add_argument("--force", action="store_true", help="replace OUT if it exists")
    parser.add_argument("--progress", action=argparse.BooleanOptionalAction, help="default: only on a terminal")
    options.add_reading(parser)
    options.add_fields(parser)


def run(arguments: argparse.Namespace) -> int:
    path, out = arguments.path, arguments.out
    if os.path.isfile(out) and os.path.exists(path) and os.path.samefile(path, out):
        raise DataError(f"{out}: it is what would be packed. Give OUT another name.")
    if os.path.isfile(out) and not arguments.force:
        raise DataError(f"{out}: it exists already. Pass --force to replace it.")
    source = options.open_path(arguments)
    if isinstance(source, SavedFile):
        raise DataError(f"{path}: it is packed already. To change it, use GPUDataset.load(path, fields).save(out).")
    fields = options.fields_of(source, arguments)
    packing.pack(
        source, out, fields, overwrite=arguments.force, num_workers=arguments.workers, progress=arguments.progress
    )
    packed = SavedFile.open(out)
    samples, names, nbytes = packed.description.samples, list(packed.columns), packed.container.size
    if arguments.json:
        print(json.dumps({"path": out, "samples": samples, "fields": names, "nbytes": nbytes}, indent=2))
    else:
        print(f"Packed {counted(samples, 'sample')} with the fields {names} into {plain(out)} ({size(nbytes)}).")
        print(f"Load it with GPUDataset.load({out!r}).")
    return 0
