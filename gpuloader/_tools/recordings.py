"""What `gpuloader inspect` finds out about audio: its hours, its rates, and the silent or clipped recordings."""

import collections
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from gpuloader._dtypes import from_storage, is_pcm
from gpuloader._saved.file import Saved
from gpuloader._storage.column import Column
from gpuloader._tools.inspection import FieldScan, FileOf, scan_source
from gpuloader.sources._audio import Decoder, Recording, Waveform
from gpuloader.sources._datasets import Source

_SILENT = 10 ** (-60 / 20)
_FULL_SCALE = 0.999
_FACTS = "<recordings>"
"""The field in which a sample brings its `Facts` back from a worker."""


class Facts(NamedTuple):
    """Of one recording, before it was resampled."""

    rate: int
    seconds: float
    problem: str | None


class AudioSummary(NamedTuple):
    sample_rate: int
    """As it is delivered."""
    seconds: list[float]
    rates: dict[int, int]
    """How many recordings have each, commonest first."""


class Survey(NamedTuple):
    samples: int
    scans: dict[str, FieldScan]
    file_of: FileOf
    audio: dict[str, AudioSummary]


class _Surveyed(Dataset[dict[str, Any]]):
    """A source's samples with the facts of their recordings. Mixed rates are resampled, to be reported together."""

    def __init__(self, source: Source, decoder: Decoder) -> None:
        self._source, self._decoder = source, decoder

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> dict[str, Any]:
        recordings = self._source._recordings(index, self._decoder)
        sample = self._source._sample(index, {name: self._decoder.waveform(each) for name, each in recordings.items()})
        return sample | {_FACTS: _Opaque({name: _facts(each) for name, each in recordings.items()})}


class _Opaque:
    """Keeps a mapping from being read as fields."""

    def __init__(self, facts: dict[str, Facts]) -> None:
        self.facts = facts


def survey(source: Source, num_workers: int, rate: int | None = None) -> Survey:
    """`scan_source`, for a source that decodes audio. With no rate asked for, the commonest is taken."""
    assert source._decoder is not None
    is_free = source._decoder.rate_from is not None
    decoder = Decoder(rate or source._decoder.sample_rate, source._decoder.channel)
    count, scans, file_of = scan_source(_Surveyed(source, decoder), num_workers, keep=_FACTS)
    rows: list[dict[str, Facts]] = [each.facts for each in scans.pop(_FACTS).kept]
    rates = collections.Counter(each.rate for row in rows for each in row.values())
    if is_free and rates[decoder.sample_rate] < max(rates.values()):
        return survey(source, num_workers, rates.most_common(1)[0][0])  # The lengths were those of another rate.
    audio = {}
    for name in rows[0]:
        column = [row[name] for row in rows]
        for index, facts in enumerate(column):
            if facts.problem:
                scans[name].audio_problems[facts.problem].append(index)
            if is_free and facts.rate != decoder.sample_rate:
                scans[name].audio_problems["other rate"].append(index)
        found = dict(collections.Counter(each.rate for each in column).most_common())
        audio[name] = AudioSummary(decoder.sample_rate, [each.seconds for each in column], found)
    return Survey(count, scans, file_of, audio)


def listen_to_file(file: Saved, scans: dict[str, FieldScan]) -> None:
    """Add the problems of the fields that are stored as 16-bit audio."""
    for name, column in file.columns.items():
        if isinstance(column, Column) and is_pcm(column.values.dtype, column.dtype) and len(column.shape) == 1:
            for index in range(file.description.samples):
                if problem := _problem(from_storage(column.sample(index), torch.float32).numpy()):
                    scans[name].audio_problems[problem].append(index)


def _facts(recording: Recording) -> Facts:
    return Facts(recording.rate, len(recording.samples) / recording.rate, _problem(recording.samples))


def _problem(samples: Waveform) -> str | None:
    """A recording that was scaled to full scale touches it, but does not stay there."""
    if not len(samples):
        return None
    if (peak := max(samples.max(), -samples.min())) < _SILENT:
        return "silent"
    if peak >= _FULL_SCALE:
        loud = np.abs(samples) >= _FULL_SCALE
        if (loud[:-2] & loud[1:-1] & loud[2:]).any():
            return "clipped"
    return None
