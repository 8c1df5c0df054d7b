"""A report as text, and as a picture."""

from gpuloader._errors import DataError
from gpuloader._storage.store import DEFAULT_MEMORY_LIMIT
from gpuloader._text import counted, plain, size, table
from gpuloader._tools.inspect.lengths import Lengths
from gpuloader._tools.inspect.report import FieldReport, Fit, Report, Suspects

_BAR_WIDTH = 40
_SUSPECTS_SHOWN = 10


def text(report: Report) -> str:
    blocked = any(each.blocking for each in report.suspects)
    parts = [
        f"{plain(report.path)}: {counted(report.samples, 'sample')}",
        table(("field", "dtype", "shape", "size"), [_row(field) for field in report.fields]),
        _fit(report.memory),
        *(_lengths(field.name, field.lengths, report.batch_size) for field in report.fields if field.lengths),
        *(list(map(_suspects, report.suspects)) or ["No sample looks suspect."]),
        "Once those samples are mended, load it with:" if blocked else "Load it with:",
        report.code,
    ]
    return "\n\n".join(parts)


def _row(field: FieldReport) -> tuple[str, ...]:
    if field.smallest_shape is None or field.largest_shape is None:
        return plain(field.name), "objects", "", ""
    sizes = enumerate(zip(field.smallest_shape, field.largest_shape, strict=True))
    shape = ", ".join(
        f"{low}..{high}" if axis in (field.ragged_axes or ()) else str(low) for axis, (low, high) in sizes
    )
    stored = "" if field.storage_dtype == field.dtype else f", stored as {field.storage_dtype}"
    return plain(field.name), f"{field.dtype}{stored}", f"[{shape}]", size(field.nbytes or 0)


def _fit(fit: Fit) -> str:
    needed = f"The arrays take {size(fit.nbytes)}."
    if fit.allowance is None:
        here = "There is no GPU here" if fit.device is None else f"The memory of {fit.device} is unknown"
        return f"{needed} {here}; by default they fit one with {size(fit.nbytes / DEFAULT_MEMORY_LIMIT)} or more."
    limit = f"{fit.device}, where the default memory_limit allows {size(fit.allowance)}"
    if fit.fits:
        return f"{needed} They fit on {limit}."
    return (
        f"{needed} They do not fit on {limit}.\nFields that don't fit stay on the host. To make room, raise "
        "memory_limit, or store them narrower with `gpuloader pack --storage-dtype float16`."
    )


def _lengths(name: str, lengths: Lengths, batch_size: int) -> str:
    tallest, digits = max(each.samples for each in lengths.histogram), len(str(lengths.longest))
    lines = [f"Lengths of {name!r}: {lengths.shortest} to {lengths.longest}, median {lengths.median}"]
    for each in lengths.histogram:
        bar = "#" * -(-each.samples * _BAR_WIDTH // tallest)  # Rounded up, so that a lone outlier shows.
        lines.append(f"  {each.first:>{digits}} to {each.last:>{digits}} | {bar:<{_BAR_WIDTH}} {each.samples:,}")
    lines.append(
        f"Padding in batches of {batch_size}: {lengths.padding_shuffled:.1%} shuffled, "
        f"{lengths.padding_by_length:.1%} with bucket_by={name!r}."
    )
    return "\n".join(lines)


def _suspects(suspects: Suspects) -> str:
    samples = suspects.samples
    lines = [f"Suspect in {suspects.field!r}: {suspects.problem}, {counted(len(samples), 'sample')}. {suspects.advice}"]
    lines += [plain(f"sample {each.index}: {each.file or 'no file'}") for each in samples[:_SUSPECTS_SHOWN]]
    if len(samples) > _SUSPECTS_SHOWN:
        lines.append(f"and {len(samples) - _SUSPECTS_SHOWN:,} more, which --json lists")
    return "\n  ".join(lines)


def plot(report: Report, path: str) -> None:
    """A histogram for each sequence, in the format that the extension names."""
    from matplotlib.figure import Figure  # Not pyplot, which would look for a display.

    sequences = {field.name: field.lengths for field in report.fields if field.lengths}
    if not sequences:
        raise DataError(f"{report.path}: no field has one ragged axis, so there are no lengths. Leave --plot out.")
    figure = Figure(figsize=(7, 3 * len(sequences)), layout="constrained")
    for row, (name, lengths) in enumerate(sequences.items(), 1):
        axes, bins = figure.add_subplot(len(sequences), 1, row), lengths.histogram
        axes.stairs([each.samples for each in bins], [*(each.first for each in bins), lengths.longest + 1], fill=True)
        axes.set_title(plain(name), parse_math=False, usetex=False)
        axes.set(xlabel="length", ylabel="samples")
    figure.savefig(path)
