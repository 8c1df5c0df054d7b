"""`gpuloader inspect`."""

import argparse
import json
import os
from collections.abc import Collection
from typing import Any

from torch.utils.data import StackDataset

from gpuloader import _runtime
from gpuloader._errors import DataError
from gpuloader._field import given
from gpuloader._saved.file import Saved
from gpuloader._storage.store import DEFAULT_MEMORY_LIMIT
from gpuloader._text import counted, plain, size, table
from gpuloader._tools import inspection, recordings
from gpuloader._tools.cli import options
from gpuloader._tools.inspection import ADVICE, BLOCKING, FieldSummary, FileOf, Lengths
from gpuloader._tools.parallel import parallel_folders
from gpuloader._tools.plots import panels
from gpuloader._tools.recordings import AudioSummary, Survey
from gpuloader.sources import read
from gpuloader.sources._datasets import Files

SUMMARY = "Show what a dataset holds, whether it fits, which files look wrong, and the code to load it."
EXAMPLE = "gpuloader inspect mels/ --batch-size 16 --plot lengths.png"

_BAR_WIDTH = 40
_SUSPECTS_SHOWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help=f"{options.PATH_HELP}, or a saved dataset")
    parser.add_argument("--batch-size", type=options.positive, default=32, metavar="N", help="default: 32")
    parser.add_argument("--plot", type=options.picture, metavar="FILE", help="draw the lengths to a .png, .svg or .pdf")
    options.add_reading(parser)


def run(arguments: argparse.Namespace) -> int:
    source = options.open_path(arguments, needs_audio=False)
    undecoded = None if isinstance(source, Saved) else source._undecoded()
    is_folder = isinstance(source, Files) and os.path.isdir(arguments.path)
    folders = parallel_folders(source) if is_folder else {}
    samples, scans, file_of, audio = _survey(source, folders, arguments)
    arrays = {
        name: inspection.summarise(scan, arguments.batch_size, has_own_lengths=f"{name}_lengths" in scans)
        for name, scan in scans.items()
        if scan.groups
    }
    sequences = {name: each.lengths for name, each in arrays.items() if each.lengths}
    suspects = [(name, *found) for name, each in arrays.items() for found in each.suspects.items()]
    blocked = any(problem in BLOCKING for _, problem, _ in suspects)
    reading = options.read_options(arguments)
    if any(problem == "other rate" for _, problem, _ in suspects):
        reading["sample_rate"] = next(iter(audio.values())).sample_rate
    code = _code(arguments, None if isinstance(source, Saved) else reading, folders, arrays)
    nbytes = sum(each.nbytes for each in arrays.values())
    device, allowance = _gpu()
    if arguments.json:
        fits = None if allowance is None else nbytes <= allowance
        report = {
            "path": arguments.path,
            "samples": samples,
            "batch_size": arguments.batch_size,
            "fields": [_field_json(name, arrays.get(name)) for name in scans],
            "memory": {"nbytes": nbytes, "device": device, "allowance": allowance, "fits": fits},
            "suspects": [_suspects_json(*each, file_of) for each in suspects],
            "code": code,
        }
        if audio:
            report["audio"] = [_audio_json(name, each) for name, each in audio.items()]
        if undecoded:
            report["undecoded"] = undecoded
        if folders:
            report["parallel_folders"] = folders
        print(json.dumps(report, indent=2))
    else:
        sections = [
            f"{plain(arguments.path)}: {counted(samples, 'sample')}",
            *([_folders_text(folders)] if folders else []),
            table(("field", "dtype", "shape", "size"), [_field_row(name, arrays.get(name)) for name in scans]),
            f"The arrays take {size(nbytes)}. {_fit_text(nbytes, device, allowance, audio)}",
            *([f"Column {undecoded!r} has recordings. Pass --audio to decode them."] if undecoded else []),
            *(_audio_text(name, each) for name, each in audio.items()),
            *(_lengths_text(name, lengths, arguments.batch_size) for name, lengths in sequences.items()),
            *([_suspects_text(*each, file_of) for each in suspects] or ["No sample looks suspect."]),
            "Once those samples are mended, load it with:" if blocked else "Load it with:",
            code,
        ]
        print("\n\n".join(sections))
    if arguments.plot and not sequences:
        raise DataError(f"{arguments.path}: no field has one ragged axis, so there are no lengths. Leave --plot out.")
    if arguments.plot:
        _plot(sequences, arguments.plot)
    return int(blocked)


def _survey(source: Any, folders: dict[str, str], arguments: argparse.Namespace) -> Survey:
    if isinstance(source, Saved):
        source.verify()
        found = Survey(*inspection.scan_file(source), {})
        recordings.listen_to_file(source, found.scans)
        return found
    if folders:
        parts: dict[str, Any] = {name: read(path, **options.read_options(arguments)) for name, path in folders.items()}
        samples, scans, _ = inspection.scan_source(StackDataset(**parts), arguments.workers)
        return Survey(samples, scans, lambda field, index: parts[field.rpartition(".")[0]]._paths[index], {})
    if source.sample_rate is None:
        found = Survey(*inspection.scan_source(source, arguments.workers), {})
    else:
        found = recordings.survey(source, arguments.workers)
    return found._replace(file_of=lambda field, index: source._file_of(field, index) or found.file_of(field, index))


def _gpu() -> tuple[str | None, int | None]:
    """Its name, and the bytes that the default `memory_limit` grants there."""
    if _runtime.accelerator() is None:
        return None, None
    total = _runtime.total_memory(device := _runtime.concrete(None))
    return _runtime.device_name(device), None if total is None else int(total * DEFAULT_MEMORY_LIMIT)


def _code(
    arguments: argparse.Namespace,
    reading: dict[str, Any] | None,
    folders: dict[str, str],
    arrays: dict[str, FieldSummary],
) -> str:
    """`reading` has the options of `read`, or is None for a saved dataset."""
    fields = {name: each.options for name, each in arrays.items() if given(each.options)}
    declared = f", fields={fields!r}" if fields else ""
    lines = ["import torch"] if any(field.dtype for field in fields.values()) else []
    lines.append(f"from gpuloader import DataLoader, {'Field, ' if fields else ''}GPUDataset")
    if reading is None:
        dataset = f"GPUDataset.load({arguments.path!r}{declared})"
    else:
        lines.append("from gpuloader.sources import read")
        keywords = "".join(f", {name}={value!r}" for name, value in reading.items())
        source = f"read({arguments.path!r}{keywords})"
        if folders:
            lines += ["from torch.utils.data import StackDataset", "", f"folders = {folders!r}"]
            source = f"StackDataset(**{{name: read(path{keywords}) for name, path in folders.items()}})"
        workers = f", num_workers={arguments.workers}" if arguments.workers else ""
        dataset = f"GPUDataset({source}{declared}{workers})"
    sequences = [name for name, each in arrays.items() if each.lengths]
    by_length = f", bucket_by={max(sequences, key=lambda name: arrays[name].nbytes)!r}" if sequences else ""
    loader = f"DataLoader(data, batch_size={arguments.batch_size}, shuffle=True{by_length})"
    return "\n".join([*lines, "", f"data = {dataset}", f"loader = {loader}"])


def _field_json(name: str, field: FieldSummary | None) -> dict[str, Any]:
    """All but the name are None for a field of objects."""
    keys = ("dtype", "storage_dtype", "smallest_shape", "largest_shape", "ragged_axes", "nbytes", "lengths")
    found = {"name": name} | {key: field and getattr(field, key) for key in keys}
    if field and field.lengths:
        bins = [{"first": first, "last": last, "samples": count} for first, last, count in field.lengths.histogram]
        found["lengths"] = field.lengths._asdict() | {"histogram": bins}
    return found


def _field_row(name: str, field: FieldSummary | None) -> tuple[str, ...]:
    if field is None:
        return plain(name), "objects", "", ""
    sizes = enumerate(zip(field.smallest_shape, field.largest_shape, strict=True))
    shape = ", ".join(f"{low}..{high}" if axis in field.ragged_axes else str(low) for axis, (low, high) in sizes)
    stored = "" if field.storage_dtype == field.dtype else f", stored as {field.storage_dtype}"
    return plain(name), f"{field.dtype}{stored}", f"[{shape}]", size(field.nbytes)


def _fit_text(nbytes: int, device: str | None, allowance: int | None, audio: Collection[str]) -> str:
    if allowance is None:
        here = "There is no GPU here" if device is None else f"The memory of {device} is unknown"
        return f"{here}; by default they fit one with {size(nbytes / DEFAULT_MEMORY_LIMIT)} or more."
    limit = f"{device}, where the default memory_limit allows {size(allowance)}"
    if nbytes <= allowance:
        return f"They fit on {limit}."
    narrower = " --storage-dtype ".join(f"{plain(name)}=int16" for name in audio) or "float16"
    return (
        f"They do not fit on {limit}.\nFields that don't fit stay on the host. To make room, raise "
        f"memory_limit, or store them narrower with `gpuloader pack --storage-dtype {narrower}`."
    )


def _folders_text(folders: dict[str, str]) -> str:
    return (
        f"The folders {list(folders)} hold different fields of the same samples, so they are read side by side.\n"
        "To add a manifest's columns, give that as PATH, with --file FIELD=TEMPLATE for each folder."
    )


def _audio_json(name: str, audio: AudioSummary) -> dict[str, Any]:
    rates = [{"rate": rate, "samples": count} for rate, count in audio.rates.items()]
    return {"field": name, "hours": sum(audio.seconds) / 3600, "sample_rate": audio.sample_rate, "rates": rates}


def _audio_text(name: str, audio: AudioSummary) -> str:
    total = round(sum(audio.seconds))
    clock = f"{total // 3600}:{total // 60 % 60:02}:{total % 60:02}"
    rates = ", ".join(f"{rate} Hz ({counted(count, 'sample')})" for rate, count in audio.rates.items())
    resampled = "" if list(audio.rates) == [audio.sample_rate] else f", resampled to {audio.sample_rate} Hz"
    return (
        f"Audio in {name!r}: {sum(audio.seconds) / 3600:,.2f} hours ({clock}), "
        f"from {min(audio.seconds):.2f} to {max(audio.seconds):.2f} s each.\nRecorded at {rates}{resampled}."
    )


def _lengths_text(name: str, lengths: Lengths, batch_size: int) -> str:
    tallest, digits = max(count for _, _, count in lengths.histogram), len(str(lengths.longest))
    lines = [f"Lengths of {name!r}: {lengths.shortest} to {lengths.longest}, median {lengths.median}"]
    for first, last, count in lengths.histogram:
        bar = "#" * -(-count * _BAR_WIDTH // tallest)  # Rounded up, so that a lone outlier shows.
        lines.append(f"  {first:>{digits}} to {last:>{digits}} | {bar:<{_BAR_WIDTH}} {count:,}")
    lines.append(
        f"Padding in batches of {batch_size}: {lengths.padding_shuffled:.1%} shuffled, "
        f"{lengths.padding_by_length:.1%} with bucket_by={name!r}."
    )
    return "\n".join(lines)


def _suspects_json(field: str, problem: str, indices: list[int], file_of: FileOf) -> dict[str, Any]:
    found = {"field": field, "problem": problem, "advice": ADVICE[problem], "blocking": problem in BLOCKING}
    return found | {"samples": [{"index": index, "file": file_of(field, index)} for index in indices]}


def _suspects_text(field: str, problem: str, indices: list[int], file_of: FileOf) -> str:
    lines = [f"Suspect in {field!r}: {problem}, {counted(len(indices), 'sample')}. {ADVICE[problem]}"]
    lines += [plain(f"sample {index}: {file_of(field, index) or 'no file'}") for index in indices[:_SUSPECTS_SHOWN]]
    if len(indices) > _SUSPECTS_SHOWN:
        lines.append(f"and {len(indices) - _SUSPECTS_SHOWN:,} more, which --json lists")
    return "\n  ".join(lines)


def _plot(sequences: dict[str, Lengths], path: str) -> None:
    """A histogram for each sequence, in the format that the extension names."""
    figure, grid = panels([plain(name) for name in sequences], 1, (7, 3))
    for axes, lengths in zip(grid, sequences.values(), strict=True):
        firsts, _, counts = zip(*lengths.histogram, strict=True)
        axes.stairs(counts, [*firsts, lengths.longest + 1], fill=True)
        axes.set(xlabel="length", ylabel="samples")
    figure.savefig(path)
