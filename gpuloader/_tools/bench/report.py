"""A benchmark's figures, as text, as JSON and as a picture."""

import dataclasses
import statistics
from typing import Any

from gpuloader._text import size, table
from gpuloader._tools.plots import panels


@dataclasses.dataclass
class Result:
    """One loader's figures."""

    name: str
    data_bytes: int
    peak_bytes: int | None
    """The growth of memory over the set-up and the first epoch."""
    setup_seconds: float
    """The time from the samples in memory to the first batch."""
    waiting_share: float | None = None
    """The fraction of a small model's training step that is spent waiting. The name is a key of the JSON."""
    rates: list[float] = dataclasses.field(default_factory=list)
    """Batches a second in each round, over a whole shuffled epoch."""

    def as_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "batches_per_second": max(self.rates),
            "median_batches_per_second": statistics.median(self.rates),
            "worst_batches_per_second": min(self.rates),
        } | {key: value for key, value in vars(self).items() if key != "rates"}


@dataclasses.dataclass
class Report:
    """The outcome of one comparison."""

    device: str
    executor: str
    executor_reason: str
    threads: int
    torch_workers_tried: dict[int, float]
    """Batches a second at each worker count, in one epoch."""
    results: list[Result]
    """gpuloader's, torch's, those of the other peers, and last the plain copy's."""
    notes: list[str]
    checked: str
    """What the loaders' batches were shown to have in common."""

    def ratio(self, other: Result) -> float:
        """Return gpuloader's best rate over that of `other`."""
        return max(self.results[0].rates) / max(other.rates)

    @property
    def fastest_peer(self) -> Result:
        """The fastest of the other loaders, torch's included."""
        return max(self.results[1:-1], key=lambda each: max(each.rates))

    @property
    def verdict(self) -> str:
        """A loader is faster only if its worst epoch beat the other's best. A single round shows no spread."""
        ours, theirs = self.results[0].rates, self.fastest_peer.rates
        if len(ours) < 2 or (min(ours) <= max(theirs) and min(theirs) <= max(ours)):
            return "unclear"
        return "faster" if max(ours) > max(theirs) else "slower"

    @property
    def verdict_in_words(self) -> str:
        return "too much spread to tell" if self.verdict == "unclear" else self.verdict

    def as_json(self) -> dict[str, Any]:
        ours, torch, *peers, limit = (each.as_json() for each in self.results)
        return {key: value for key, value in vars(self).items() if key != "results"} | {
            "gpuloader": ours,
            "torch": torch,
            "peers": peers,
            "limit": limit,
            "rounds": len(self.results[0].rates),
            "torch_workers": max(self.torch_workers_tried, key=self.torch_workers_tried.__getitem__),
            "ratio": self.ratio(self.results[1]),
            "fastest_peer": self.fastest_peer.name,
            "ratio_to_fastest_peer": self.ratio(self.fastest_peer),
            "verdict": self.verdict,
        }

    def text(self) -> str:
        rounds, training = len(self.results[0].rates), self.results[0].waiting_share is not None
        header = ["loader", "batches/s", "median", "worst", "ours is", "memory", "peak", "set-up"]
        rows = [
            (
                each.name,
                *(rounded(rate) for rate in (max(each.rates), statistics.median(each.rates), min(each.rates))),
                f"{self.ratio(each):.2f}x",
                size(each.data_bytes),
                "" if each.peak_bytes is None else size(each.peak_bytes),
                f"{each.setup_seconds:.2f} s",
                *["" if each.waiting_share is None else f"{each.waiting_share:.1%}"] * training,
            )
            for each in self.results
        ]
        tried = ", ".join(f"{rounded(rate)} with {workers}" for workers, rate in self.torch_workers_tried.items())
        ratio, peer = self.ratio(self.results[1]), self.fastest_peer
        lines = [
            f"device {self.device}, {self.threads} threads; executor {self.executor} ({self.executor_reason})",
            self.checked,
            "",
            table(header + ["waiting"] * training, rows),
            "",
            f"gpuloader's best epoch is {self.ratio(peer):.2f}x as fast as that of the fastest peer ({peer.name}).",
            "The spread between epochs is too wide to tell which is faster."
            if self.verdict == "unclear"
            else f"gpuloader is {self.verdict}: the two loaders' ranges from worst to best do not overlap.",
            f"gpuloader is {ratio:.1f}x as fast as torch, by each one's best of {rounds} interleaved epochs.",
            f"torch's batches/s by worker count: {tried}.",
        ]
        if training:
            lines.append("'waiting' is the fraction of a small model's training step that is spent waiting for data.")
        return "\n".join(lines + self.notes)


def rounded(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.1f}"


def plot(reports: dict[str, Report], path: str) -> None:
    """Draw a panel for each report, under its title. Bars reach the best epoch, and whiskers go back to the worst."""
    figure, grid = panels(list(reports), min(2, len(reports)))
    for axes, report in zip(grid, reports.values(), strict=True):
        results = report.results
        best = [max(each.rates) for each in results]
        spread = [max(each.rates) - min(each.rates) for each in results]
        colours = ["tab:orange" if each is report.fastest_peer else "darkgray" for each in results]
        colours[0], colours[-1] = "tab:blue", "gainsboro"
        bars = axes.barh([each.name for each in results], best, xerr=[spread, [0] * len(best)], color=colours)
        axes.bar_label(bars, [rounded(rate) for rate in best], padding=3)
        summary = (
            f"gpuloader is at {report.ratio(report.fastest_peer):.2f}x the fastest peer: {report.verdict_in_words}"
        )
        axes.set(xlabel=f"batches a second on {report.device}\n{summary}", xlim=(0, 1.15 * max(best)))
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)
