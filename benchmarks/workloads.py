"""Every workload of `gpuloader bench`, as one table and one picture.

Run it as `python -m benchmarks.workloads PICTURE [FOLDER]`. FOLDER has real lengths to use, one on each line, in
`ljspeech_frames.txt`, `ljspeech_tokens.txt` and `digits_frames.txt`. Each workload has a process of its own.
"""

import concurrent.futures
import multiprocessing
import sys
from pathlib import Path

from gpuloader import _runtime
from gpuloader._text import table
from gpuloader._tools.bench.compare import compare
from gpuloader._tools.bench.own import evenly_spaced
from gpuloader._tools.bench.report import Report, plot, rounded
from gpuloader._tools.bench.workloads import WORKLOADS, Corpus

FILES = dict.fromkeys(("speech", "log-mel", "tts", "asr"), "ljspeech_frames")
FILES |= {"keywords": "digits_frames", "tokens": "ljspeech_tokens"}


def lengths_of(name: str, folder: str | None) -> list[int]:
    """Waveforms are large, so their workloads take only as many real lengths as usual, evenly spaced."""
    workload = WORKLOADS[name]
    if not (folder and name in FILES):
        return workload.spread.lengths(workload.samples)
    lengths = [int(line) for line in Path(folder, f"{FILES[name]}.txt").read_text().split()]
    return [lengths[index] for index in evenly_spaced(len(lengths), workload.samples)] if workload.chain else lengths


def measure(name: str, folder: str | None) -> Report:
    multiprocessing.set_start_method("fork", force=True)
    workload = WORKLOADS[name]
    return compare(
        Corpus(workload, lengths_of(name, folder)), workload.batch_size, _runtime.concrete(None), training=True
    )


def summary(reports: dict[str, Report]) -> str:
    """gpuloader beside each workload's fastest peer, by their best epochs."""
    rows = []
    for name, report in reports.items():
        peer = report.fastest_peer
        rates = (rounded(max(each.rates)) for each in (report.results[0], peer))
        rows.append((name, peer.name, *rates, f"{report.ratio(peer):.2f}x", report.verdict_in_words))
    return table(("workload", "fastest peer", "our batches/s", "its batches/s", "ours is", "verdict"), rows)


def main(picture: str, folder: str | None = None) -> None:
    reports = {}
    for name in (*FILES, "six-fields", "vocoder", "augmented", "tiny"):
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            reports[name] = pool.submit(measure, name, folder).result()
        print(f"{name}\n{reports[name].text()}\n", flush=True)
    print(summary(reports))
    titles = {name: f"{name}: {WORKLOADS[name].description}, batch {WORKLOADS[name].batch_size}" for name in FILES}
    plot({title: reports[name] for name, title in titles.items()}, picture)


if __name__ == "__main__":
    main(*sys.argv[1:])
