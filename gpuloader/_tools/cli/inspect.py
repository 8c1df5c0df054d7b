"""`gpuloader inspect`."""

import argparse
import dataclasses
import functools
import json
from collections.abc import Mapping

from gpuloader._errors import naming
from gpuloader._field import Field
from gpuloader._saved.file import SavedFile
from gpuloader._tools.cli import options
from gpuloader._tools.inspect import census, render, report

SUMMARY = "Show what a dataset holds, whether it fits, which files look wrong, and the code to load it."
EXAMPLE = "gpuloader inspect mels/ --batch-size 16 --plot lengths.png"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help=f"{options.PATH_HELP}, or a saved dataset")
    parser.add_argument("--batch-size", type=options.positive, default=32, metavar="N", help="default: 32")
    parser.add_argument("--plot", type=options.picture, metavar="FILE", help="draw the lengths to a .png, .svg or .pdf")
    options.add_reading(parser)


def run(arguments: argparse.Namespace) -> int:
    source = options.open_path(arguments)
    if saved := isinstance(source, SavedFile):
        with naming(arguments.path):
            source.container.verify_all()
        counted = census.of_file(source)
    else:
        counted = census.of_source(source, arguments.workers, progress=None)
    found = report.build(arguments.path, counted, arguments.batch_size, functools.partial(_opening, arguments, saved))
    print(json.dumps(dataclasses.asdict(found), indent=2) if arguments.json else render.text(found))
    if arguments.plot:
        render.plot(found, arguments.plot)
    return int(any(each.blocking for each in found.suspects))


def _opening(arguments: argparse.Namespace, saved: bool, fields: Mapping[str, Field]) -> str:
    declared = f", fields={dict(fields)!r}" if fields else ""
    if saved:
        return f"GPUDataset.load({arguments.path!r}{declared})"
    reading = "".join(f", {name}={value!r}" for name, value in options.read_options(arguments).items())
    workers = f", num_workers={arguments.workers}" if arguments.workers else ""
    return f"GPUDataset(read({arguments.path!r}{reading}){declared}{workers})"
