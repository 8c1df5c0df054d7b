"""`gpuloader inspect`. It gathers one report, and prints that as JSON or as text."""

import argparse
import functools
import json
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch.utils.data import StackDataset, Subset

from gpuloader import DataError, Field, GPUDataset, _runtime
from gpuloader._preview import page_of
from gpuloader._saved.file import Saved
from gpuloader._storage.store import DEFAULT_MEMORY_LIMIT
from gpuloader._text import counted, plain, size, table
from gpuloader._tools.cli import options
from gpuloader._tools.inspection import scan
from gpuloader._tools.inspection.parallel import parallel_folders
from gpuloader._tools.inspection.summary import ADVICE, BLOCKING, Facts, summarise
from gpuloader._tools.plots import panels
from gpuloader.sources import read
from gpuloader.sources._opening import NotDamage

SUMMARY = "Show what a dataset holds, whether it fits, which files look wrong, and the code to load it."
EXAMPLE = "gpuloader inspect mels/ --batch-size 16 --plot lengths.png"

_BAR_WIDTH = 40
_SUSPECTS_SHOWN = 10
_SAMPLES_PREVIEWED = 8
Json = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help=f"{options.PATH_HELP}, or a saved dataset")
    parser.add_argument("--batch-size", type=options.positive, default=32, metavar="N", help="default: 32")
    parser.add_argument("--plot", type=options.picture, metavar="FILE", help="draw the lengths to a .png, .svg or .pdf")
    page = functools.partial(options.picture, suffixes=(".html", ".htm"))
    parser.add_argument("--preview", type=page, metavar="FILE", help="show and play a few samples in an .html file")
    options.add_reading(parser)


def run(arguments: argparse.Namespace) -> int:
    report, preview = _report(arguments)
    print(json.dumps(report, indent=2) if arguments.json else "\n\n".join(_sections(report)))
    if arguments.plot:
        _plot(report, arguments.plot)
    if arguments.preview:
        preview()
    needs_skipping = bool(report["bad"]) and "skip_bad" not in options.read_options(arguments)
    return int(needs_skipping or _is_blocked(report))


def _is_blocked(report: Json) -> bool:
    """Tell whether the report's code fails until some samples are mended."""
    return len(report["bad"]) > report["samples"] or any(each["blocking"] for each in report["suspects"])


def _report(arguments: argparse.Namespace) -> tuple[Json, Callable[[], None]]:
    """Return the report, and a function that writes the preview of the data as the report's code would load it."""
    source = None
    try:
        return _report_on(source := options.open_path(arguments, needs_audio=False), arguments)
    except DataError as error:
        if isinstance(source, Saved):
            raise
        # Only now are the files checked one by one, so that a sound corpus is decoded once.
        try:
            source = options.open_path(arguments, needs_audio=False, keeps_bad=True)
        except (DataError, argparse.ArgumentError):
            raise error from None
        scan.skip_all_bad(source)
        # With --skip-bad, `read` refuses a mix of rates, which the report can show.
        if not len(source) or not (source.skipped or isinstance(error, NotDamage)):
            raise
    try:
        return _report_on(source, arguments)
    except DataError as error:
        bad = [each._asdict() for each in source.skipped]
        raise DataError(f"{error}\n{_bad_text(bad)}") if bad else error from None


def _report_on(source: Any, arguments: argparse.Namespace) -> tuple[Json, Callable[[], None]]:
    is_saved, reading = isinstance(source, Saved), options.read_options(arguments)
    if bad := [] if is_saved else [each._asdict() for each in source.skipped]:
        reading["skip_bad"] = True
    folders = parallel_folders(source) if os.path.isdir(arguments.path) else {}
    found, file_of = _scan(source, {name: read(path, **reading) for name, path in folders.items()}, arguments.workers)
    fields: list[Json] = []
    suspects, declared = [], {}
    for name, field in found.fields.items():
        if not field.arrays:
            fields.append({"name": name} | dict.fromkeys(Facts._fields))
            continue
        has_own_lengths = f"{name}_lengths" in found.fields
        facts, problems, declared[name] = summarise(field, arguments.batch_size, has_own_lengths=has_own_lengths)
        fields.append({"name": name} | facts._asdict())
        for problem, indices in problems.items():
            files = [{"index": index, "file": file_of(name, index) or found.file_of(name, index)} for index in indices]
            verdict = {"problem": problem, "advice": ADVICE[problem], "blocking": problem in BLOCKING}
            suspects.append({"field": name, **verdict, "samples": files})
        if "other rate" in problems:
            reading["sample_rate"] = found.audio[0]["sample_rate"]
    extras = {"audio": found.audio, "undecoded": not is_saved and source._undecoded(), "parallel_folders": folders}
    report = {
        "path": arguments.path,
        "samples": found.samples,
        "batch_size": arguments.batch_size,
        "fields": fields,
        "memory": _memory(sum(each["nbytes"] or 0 for each in fields)),
        "bad": bad,
        "suspects": suspects,
        "code": _code(arguments, None if is_saved else reading, folders, fields, declared),
    } | {key: value for key, value in extras.items() if value}
    return report, functools.partial(_preview, report, None if is_saved else reading, declared, arguments.preview)


def _scan(source: Any, folders: Json, workers: int) -> tuple[scan.Scan, Callable[[str, int], str | None]]:
    """Scan a source, or its parallel `folders`. Also return a function that may know a field's file in a sample."""
    if isinstance(source, Saved):
        return scan.of_file(source), lambda field, index: None
    if folders:
        found = scan.of_source(StackDataset(**folders), workers)
        return found, lambda field, index: folders[field.rpartition(".")[0]]._paths[index]
    return (scan.of_source if source.sample_rate is None else scan.of_audio)(source, workers), source._file_of


def _memory(nbytes: int) -> Json:
    """Compare `nbytes` with what the default `memory_limit` allows on the current GPU, if there is one."""
    device = _runtime.accelerator() and _runtime.concrete(None)
    total = None if device is None else _runtime.total_memory(device)
    allowance = None if total is None else int(total * DEFAULT_MEMORY_LIMIT)
    name, fits = device and _runtime.device_name(device), None if allowance is None else nbytes <= allowance
    return {"nbytes": nbytes, "device": name, "allowance": allowance, "fits": fits}


def _code(
    arguments: argparse.Namespace, reading: Json | None, folders: Json, fields: list[Json], declared: dict[str, Field]
) -> str:
    """Write the program that loads the data. `reading` has the options of `read`, or is None for a saved dataset."""
    declared = {name: field for name, field in declared.items() if field != Field()}
    lines = ["import torch"] if any(field.dtype for field in declared.values()) else []
    lines.append(f"from gpuloader import DataLoader, {'Field, ' if declared else ''}GPUDataset")
    rest = f", fields={declared!r}" if declared else ""
    if reading is None:
        dataset = f"GPUDataset.load({arguments.path!r}{rest})"
    else:
        lines.append("from gpuloader.sources import read")
        keywords = "".join(f", {name}={value!r}" for name, value in reading.items())
        source = f"read({arguments.path!r}{keywords})"
        if folders:
            lines += ["from torch.utils.data import StackDataset", "", f"folders = {folders!r}"]
            source = f"StackDataset(**{{name: read(path{keywords}) for name, path in folders.items()}})"
        workers = f", num_workers={arguments.workers}" if arguments.workers else ""
        dataset = f"GPUDataset({source}{rest}{workers})"
    largest = max((each for each in fields if each["lengths"]), key=lambda each: each["nbytes"], default=None)
    by_length = f", bucket_by={largest['name']!r}" if largest else ""
    loader = f"DataLoader(data, batch_size={arguments.batch_size}, shuffle=True{by_length})"
    return "\n".join([*lines, "", f"data = {dataset}", f"loader = {loader}"])


def _sections(report: Json) -> Iterator[str]:
    """Yield the report's paragraphs."""
    yield f"{plain(report['path'])}: {counted(report['samples'], 'sample')}"
    if folders := list(report.get("parallel_folders", ())):
        yield (
            f"The folders {folders} hold different fields of the same samples, so they are read side by side.\n"
            "To add a manifest's columns, give that as PATH, with --file FIELD=TEMPLATE for each folder."
        )
    yield table(("field", "dtype", "shape", "size"), [_field_row(each) for each in report["fields"]])
    audio = report.get("audio", [])
    yield f"The arrays take {size(report['memory']['nbytes'])}. {_fit_text(audio, **report['memory'])}"
    if "undecoded" in report:
        yield f"Column {report['undecoded']!r} has recordings. Pass --audio to decode them."
    yield from map(_audio_text, audio)
    for field in (each for each in report["fields"] if each["lengths"]):
        yield _lengths_text(field["name"], field["lengths"], report["batch_size"])
    yield from map(_suspects_text, report["suspects"])
    if not report["suspects"] and not report["bad"]:
        yield "No sample looks suspect."
    if report["bad"]:
        yield _bad_text(report["bad"])
    yield "Once those samples are mended, load it with:" if _is_blocked(report) else "Load it with:"
    yield report["code"]


def _field_row(field: Json) -> tuple[str, ...]:
    if field["dtype"] is None:
        return plain(field["name"]), "objects", "", ""
    sizes = enumerate(zip(field["smallest_shape"], field["largest_shape"], strict=True))
    shape = ", ".join(f"{low}..{high}" if axis in field["ragged_axes"] else str(low) for axis, (low, high) in sizes)
    stored = "" if field["storage_dtype"] == field["dtype"] else f", stored as {field['storage_dtype']}"
    return plain(field["name"]), field["dtype"] + stored, f"[{shape}]", size(field["nbytes"])


def _fit_text(audio: list[Json], nbytes: int, device: str | None, allowance: int | None, fits: bool | None) -> str:
    if allowance is None:
        here = "There is no GPU here" if device is None else f"The memory of {device} is unknown"
        return f"{here}; by default they fit one with {size(nbytes / DEFAULT_MEMORY_LIMIT)} or more."
    limit = f"{device}, where the default memory_limit allows {size(allowance)}"
    if fits:
        return f"They fit on {limit}."
    narrower = " --storage-dtype ".join(f"{plain(each['field'])}=int16" for each in audio) or "float16"
    return (
        f"They do not fit on {limit}.\nFields that don't fit stay on the host. To make room, raise "
        f"memory_limit, or store them narrower with `gpuloader pack --storage-dtype {narrower}`."
    )


def _audio_text(audio: Json) -> str:
    total, rate = round(audio["hours"] * 3600), audio["sample_rate"]
    clock = f"{total // 3600}:{total // 60 % 60:02}:{total % 60:02}"
    rates = ", ".join(f"{each['rate']} Hz ({counted(each['samples'], 'sample')})" for each in audio["rates"])
    resampled = "" if all(each["rate"] == rate for each in audio["rates"]) else f", resampled to {rate} Hz"
    return (
        f"Audio in {audio['field']!r}: {audio['hours']:,.2f} hours ({clock}), from {audio['shortest_seconds']:.2f} "
        f"to {audio['longest_seconds']:.2f} s each.\nRecorded at {rates}{resampled}."
    )


def _lengths_text(name: str, lengths: Json, batch_size: int) -> str:
    tallest, digits = max(each["samples"] for each in lengths["histogram"]), len(str(lengths["longest"]))
    lines = [f"Lengths of {name!r}: {lengths['shortest']} to {lengths['longest']}, median {lengths['median']}"]
    for each in lengths["histogram"]:
        bar = "#" * -(-each["samples"] * _BAR_WIDTH // tallest)  # Rounded up, so that a lone outlier shows.
        lines.append(f"  {each['first']:{digits}} to {each['last']:{digits}} | {bar:{_BAR_WIDTH}} {each['samples']:,}")
    lines.append(
        f"Padding in batches of {batch_size}: {lengths['padding_shuffled']:.1%} shuffled, "
        f"{lengths['padding_by_length']:.1%} with bucket_by={name!r}."
    )
    return "\n".join(lines)


def _suspects_text(found: Json) -> str:
    samples = found["samples"]
    lines = [f"Suspect in {found['field']!r}: {found['problem']}, {counted(len(samples), 'sample')}. {found['advice']}"]
    lines += [plain(f"sample {each['index']}: {each['file'] or 'no file'}") for each in samples[:_SUSPECTS_SHOWN]]
    if len(samples) > _SUSPECTS_SHOWN:
        lines.append(f"and {len(samples) - _SUSPECTS_SHOWN:,} more, which --json lists")
    return "\n  ".join(lines)


def _bad_text(bad: list[Json]) -> str:
    lines = [f"Left out as bad: {counted(len(bad), 'row')}. Mend them, or pass --skip-bad if they are at most half."]
    return "\n  ".join([*lines, *(plain(f"{each['file']}: {each['cause']}") for each in bad)])


def _plot(report: Json, path: str) -> None:
    """Draw a histogram for each sequence, in the format that the extension of `path` names."""
    sequences = {each["name"]: each["lengths"] for each in report["fields"] if each["lengths"]}
    if not sequences:
        raise DataError(f"{report['path']}: no field has one ragged axis, so there are no lengths. Leave --plot out.")
    figure, grid = panels([plain(name) for name in sequences], 1)
    for axes, lengths in zip(grid, sequences.values(), strict=True):
        edges = [each["first"] for each in lengths["histogram"]] + [lengths["longest"] + 1]
        axes.stairs([each["samples"] for each in lengths["histogram"]], edges, fill=True)
        axes.set(xlabel="length", ylabel="samples")
    figure.savefig(path)


def _preview(report: Json, reading: Json | None, declared: dict[str, Field], path: str) -> None:
    """Write a page with samples from all over the data, and the first suspect of each kind that can be loaded."""
    suspects = [(each, [sample["index"] for sample in each["samples"]]) for each in report["suspects"]]
    blocked = [index for each, indices in suspects if each["blocking"] for index in indices]
    usable = np.setdiff1d(np.arange(report["samples"]), blocked)
    if not len(usable):
        raise DataError(f"{report['path']}: no sample can be loaded, so there is none to preview.")
    titles = {
        int(index): str(index) for index in usable[np.linspace(0, len(usable) - 1, _SAMPLES_PREVIEWED, dtype=int)]
    }
    for each, indices in suspects:
        for index in np.intersect1d(indices, usable)[:1].tolist():
            titles[index] = f"{titles.get(index, index)}, {each['problem']}"
    indices = sorted(titles)
    if reading is None:
        data = GPUDataset.load(report["path"], device="cpu")
        batch = data.batch(indices)
    else:
        folders = {name: read(folder, **reading) for name, folder in report.get("parallel_folders", {}).items()}
        source: Any = StackDataset(**folders) if folders else read(report["path"], **reading)
        data = GPUDataset(Subset(source, indices), declared, device="cpu", progress=False)
        batch = data.batch(range(len(indices)))
    page_of(batch, data.sample_rate, [titles[index] for index in indices]).save(path)
