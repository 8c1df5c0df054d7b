"""`gpuloader bench`."""

import argparse
import json
import math
import statistics
from pathlib import Path
from typing import Any

from gpuloader import DataError, _runtime
from gpuloader._saved.file import Saved
from gpuloader._text import counted, plain
from gpuloader._tools.bench import own
from gpuloader._tools.bench.compare import compare
from gpuloader._tools.bench.report import plot
from gpuloader._tools.bench.workloads import WORKLOADS, Corpus, InMemory
from gpuloader._tools.cli import options
from gpuloader._tools.cli.fields import fields_of

SUMMARY = "Time gpuloader beside torch's DataLoader with a hand-written collate, and other ways to load."
EXAMPLE = "gpuloader bench --workload tokens --batch-size 128\n  gpuloader bench mels/"

_DEFAULT_WORKLOAD = "ljspeech"
_OWN_BATCH_SIZE = 32
_SECONDS = 18


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", nargs="?", metavar="PATH", help=f"{options.PATH_HELP}, or a saved dataset; default: made-up data"
    )
    parser.add_argument("--workload", choices=WORKLOADS, help=f"the kind of data to make; default: {_DEFAULT_WORKLOAD}")
    count = parser.add_mutually_exclusive_group()
    count.add_argument("--samples", type=options.positive, metavar="N", help="how many to make, or to take from PATH")
    count.add_argument("--lengths", type=Path, metavar="FILE", help="make one sample for each length in this file")
    parser.add_argument(
        "--batch-size", type=options.positive, metavar="N", help=f"default: the workload's, or {_OWN_BATCH_SIZE}"
    )
    parser.add_argument("--device", help="default: the accelerator if there is one, else the CPU")
    parser.add_argument(
        "--all-rounds", action="store_true", help=f"run all 7 rounds, even if they take over {_SECONDS} s"
    )
    parser.add_argument("--training-step", action="store_true", help="show how much of a small model's step is waiting")
    parser.add_argument("--plot", type=options.picture, metavar="FILE", help="draw the comparison: .png, .svg or .pdf")
    options.add_reading(parser)
    options.add_fields(parser)


def run(arguments: argparse.Namespace) -> int:
    device = _runtime.concrete(arguments.device and _runtime.existing_device(arguments.device, "--device"))
    if arguments.path is None:
        name = arguments.workload or _DEFAULT_WORKLOAD
        corpus, heading, facts = _made_up(name, arguments)
        batch_size = arguments.batch_size or WORKLOADS[name].batch_size
    else:
        corpus, heading, facts = _own(arguments)
        batch_size = arguments.batch_size or _OWN_BATCH_SIZE
    if not arguments.json:
        print(f"{heading}, in batches of {batch_size}")
    seconds = math.inf if arguments.all_rounds else _SECONDS
    report = compare(corpus, batch_size, device, seconds=seconds, training=arguments.training_step)
    facts |= {"samples": len(corpus), "batch_size": batch_size}
    print(json.dumps(facts | report.as_json(), indent=2) if arguments.json else report.text())
    if arguments.plot:
        plot({heading.splitlines()[0]: report}, arguments.plot)
    return 0


def _made_up(name: str, arguments: argparse.Namespace) -> tuple[InMemory, str, dict[str, Any]]:
    """Make a workload's samples. Also return their heading for the text, and their facts for the JSON."""
    options.refuse_flags(arguments, "without PATH")
    workload = WORKLOADS[name]
    if arguments.lengths:
        lengths = _read_lengths(arguments.lengths)
    else:
        lengths = workload.spread.lengths(arguments.samples or workload.samples)
    shortest, median, longest = min(lengths), statistics.median_low(lengths), max(lengths)
    spread = f"{counted(len(lengths), 'sample')} of {shortest} to {longest} steps (median {median})"
    facts = {"workload": name, "lengths": {"shortest": shortest, "median": median, "longest": longest}}
    return Corpus(workload, lengths), f"{name}: {workload.description}\n{spread}", facts


def _own(arguments: argparse.Namespace) -> tuple[InMemory, str, dict[str, Any]]:
    """Take samples from PATH. Also return their heading for the text, and their facts for the JSON."""
    if arguments.workload or arguments.lengths:
        raise argparse.ArgumentError(None, "--workload and --lengths make data up, so neither applies with PATH")
    source = options.open_path(arguments)
    total = source.description.samples if isinstance(source, Saved) else len(source)
    if not total:
        raise DataError(f"{arguments.path}: it has no samples to time. Give a dataset that has some.")
    fields = {} if isinstance(source, Saved) else fields_of(source, arguments)
    corpus = own.take(source, total, arguments.samples, fields, arguments.workers)
    taken = "all" if len(corpus) == total else f"{len(corpus):,}, evenly spaced (see --samples), of"
    heading = f"{plain(arguments.path)}: fields {list(corpus[0])}\n{taken} {counted(total, 'sample')}, held in memory"
    return corpus, heading, {"path": arguments.path, "samples_in_path": total}


def _read_lengths(path: Path) -> list[int]:
    lengths = []
    for number, line in enumerate(path.read_text(encoding="utf-8-sig", errors="replace").splitlines(), 1):
        if line.strip().isdecimal():
            lengths.append(int(line))
        elif line.strip():
            raise DataError(f"{path}, line {number}: found {line[:40]!r}; put one whole number on each line, in UTF-8")
    if not lengths:
        raise DataError(f"{path} is empty; put one length on each line")
    return lengths
