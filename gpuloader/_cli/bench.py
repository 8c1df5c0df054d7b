"""`gpuloader bench`."""

import argparse
import dataclasses
import json
import statistics
import sys
from pathlib import Path

from gpuloader import _runtime
from gpuloader._bench.compare import Mismatch, Report, compare
from gpuloader._bench.workloads import WORKLOADS, Corpus
from gpuloader._errors import DataError
from gpuloader._text import size, table

SUMMARY = "Time gpuloader beside torch's DataLoader with a hand-written collate."
EXAMPLE = "gpuloader bench --workload tokens --batch-size 128"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workload", choices=WORKLOADS, default="ljspeech", help="the kind of corpus to make")
    count = parser.add_mutually_exclusive_group()
    count.add_argument("--samples", type=_positive, metavar="N", help="how many samples to make")
    count.add_argument("--lengths", type=Path, metavar="FILE", help="make one sample for each length in this file")
    parser.add_argument("--batch-size", type=_positive, metavar="N", help="default: the workload's")
    parser.add_argument("--device", help="default: the accelerator if there is one, else the CPU")


def run(arguments: argparse.Namespace) -> int:
    workload = WORKLOADS[arguments.workload]
    device = _runtime.concrete(arguments.device and _runtime.existing_device(arguments.device, "--device"))
    batch_size = arguments.batch_size or workload.batch_size
    if arguments.lengths:
        lengths = _read_lengths(arguments.lengths)
    else:
        lengths = workload.spread.lengths(arguments.samples or workload.samples)
    shortest, median, longest = min(lengths), statistics.median_low(lengths), max(lengths)
    if not arguments.json:
        print(f"{arguments.workload}: {workload.description}")
        print(
            f"{len(lengths):,} samples of {shortest} to {longest} steps (median {median}), in batches of {batch_size}"
        )
    try:
        report = compare(Corpus(workload, lengths), batch_size, device)
    except Mismatch as error:
        print(f"gpuloader bench: the loaders disagree: {error}", file=sys.stderr)
        return 1
    if arguments.json:
        corpus = {"workload": arguments.workload, "samples": len(lengths), "batch_size": batch_size}
        spread = {"shortest": shortest, "median": median, "longest": longest}
        print(json.dumps({**corpus, "lengths": spread, **dataclasses.asdict(report)}, indent=2))
    else:
        print(_text(report))
    return 0


def _text(report: Report) -> str:
    results = {"gpuloader": report.gpuloader, f"torch, {report.torch_workers} workers": report.torch}
    rows = [
        (
            name,
            f"{result.batches_per_second:,.0f}",
            f"{result.median_batches_per_second:,.0f}",
            size(result.data_bytes),
            f"{result.setup_seconds:.2f} s",
        )
        for name, result in results.items()
    ]
    tried = ", ".join(f"{rate:,.0f} with {workers}" for workers, rate in report.torch_workers_tried.items())
    lines = [
        f"device {report.device}, {report.threads} threads; executor {report.executor} ({report.executor_reason})",
        "Both loaders gave equal batches for a whole epoch.",
        "",
        table(("loader", "batches/s", "median", "memory", "set-up"), rows),
        "",
        f"gpuloader is {report.ratio:.1f}x as fast, taking each loader's best of {report.rounds} interleaved epochs.",
        f"torch's batches/s by worker count: {tried}.",
        *report.notes,
    ]
    return "\n".join(lines)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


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
