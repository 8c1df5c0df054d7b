"""A benchmark's report as text and as a picture."""

from gpuloader._text import size, table
from gpuloader._tools.bench.compare import Report


def text(report: Report) -> str:
    ours, training = report.gpuloader, report.gpuloader.waiting_share is not None
    header = ["loader", "batches/s", "median", "worst", "ours is", "memory", "peak", "set-up", *["waiting"] * training]
    rows = [
        (
            each.name,
            *(
                f"{rate:,.0f}"
                for rate in (each.batches_per_second, each.median_batches_per_second, each.worst_batches_per_second)
            ),
            f"{ours.batches_per_second / each.batches_per_second:.2f}x",
            size(each.data_bytes),
            "" if each.peak_bytes is None else size(each.peak_bytes),
            f"{each.setup_seconds:.2f} s",
            *["" if each.waiting_share is None else f"{each.waiting_share:.1%}"] * training,
        )
        for each in report.results
    ]
    tried = ", ".join(f"{rate:,.0f} with {workers}" for workers, rate in report.torch_workers_tried.items())
    lines = [
        f"device {report.device}, {report.threads} threads; executor {report.executor} ({report.executor_reason})",
        "The loaders gave equal batches for a whole epoch.",
        "",
        table(header, rows),
        "",
        f"gpuloader is {report.ratio:.1f}x as fast as torch, by each one's best of {report.rounds} interleaved epochs.",
        f"torch's batches/s by worker count: {tried}.",
        *["'waiting' is the share of a small model's training step that is spent waiting for the batch."] * training,
        *report.notes,
    ]
    return "\n".join(lines)


def plot(reports: dict[str, Report], path: str) -> None:
    """A panel for each report, under its title. Bars reach the best epoch, and whiskers go back to the worst."""
    from matplotlib.figure import Figure  # Not pyplot, which would look for a display.

    columns = min(2, len(reports))
    rows = -(-len(reports) // columns)
    figure = Figure(figsize=(6 * columns, 2.6 * rows), layout="constrained")
    for number, (title, report) in enumerate(reports.items(), 1):
        axes, results = figure.add_subplot(rows, columns, number), report.results
        best = [each.batches_per_second for each in results]
        spread = [each.batches_per_second - each.worst_batches_per_second for each in results]
        colours = ["tab:blue", *["darkgray"] * (len(results) - 2), "gainsboro"]
        bars = axes.barh([each.name for each in results], best, xerr=[spread, [0] * len(best)], color=colours)
        axes.bar_label(bars, [f"{rate:,.0f}" for rate in best], padding=3)
        axes.set_title(title, parse_math=False, usetex=False)
        axes.set(xlabel=f"batches a second on {report.device}", xlim=(0, 1.15 * max(best)))
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)
