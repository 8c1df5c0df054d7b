"""From waveforms to padded log-mels on the CPU, beside torch's loader with `torch.stft` on each clip.

Run it as `python -m benchmarks.log_mel [FOLDER_OF_LENGTHS]`. The waveforms are noise, as long as LJ Speech's clips.
torch's time is its best with no workers or with one for each core.
"""

import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.profiler import profile

from benchmarks.pipeline import best_microseconds
from benchmarks.workloads import lengths_of
from gpuloader import DataLoader, Field, GPUDataset
from gpuloader.transforms import AddNoise, LogMel, SpeedPerturb
from gpuloader.transforms._recipes import filters_of

CLIPS, BATCH_SIZE = 256, 32


def by_hand(log_mel: LogMel) -> Callable[[list[Any]], Any]:
    """The usual `collate_fn`. It does no work for Whisper's silence, and `torch.stft` cannot take Kaldi's steps."""
    recipe = log_mel._recipe
    window, filters = torch.hann_window(recipe.win_length), torch.from_numpy(filters_of(recipe)).float()

    def one(wave: torch.Tensor) -> torch.Tensor:
        if recipe.emphasis == "waveform":
            wave = torch.cat([wave[:1], wave[1:] - 0.97 * wave[:-1]])
        spectrum = torch.stft(wave, recipe.n_fft, recipe.hop_length, len(window), window, return_complex=True)
        magnitude = spectrum[: len(filters)].abs()
        mel = ((magnitude if recipe.under_root else magnitude.square()).T @ filters).clamp_(min=1e-5).log_()
        if recipe.scaling == "whisper":
            mel = (mel.clamp_(min=mel.max() - 8) + 4) / 4
            return torch.nn.functional.pad(mel, (0, 0, 0, 3000 - len(mel)), value=mel.min().item())
        return (mel - mel.mean(0)) / (mel.std(0) + 1e-5) if recipe.scaling else mel

    def collate(samples: list[Any]) -> Any:
        mels = [one(sample["audio"]) for sample in samples]
        padded = pad_sequence(mels, batch_first=True)
        return padded if recipe.time_first else padded.mT.contiguous(), torch.tensor(list(map(len, mels)))

    return collate


def peak_over_batch(data: GPUDataset, log_mel: LogMel) -> float:
    """The waveforms and the most that the transform had allocated at once, over the waveforms and the mels."""
    batch = data.batch(range(BATCH_SIZE))
    with profile(profile_memory=True) as profiler:
        mel = log_mel(batch).mel
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"]).cumsum(0).max()
    return (batch.audio.nbytes + int(peak)) / (batch.audio.nbytes + mel.nbytes)


def main(folder: str = "") -> None:
    frames = lengths_of("tts", folder)[:CLIPS]
    for name, rate in (("tacotron2", 22_050), ("kaldi", 16_000), ("nemo", 16_000), ("whisper", 16_000)):
        samples = [{"audio": torch.rand(int(count) * 256 * rate // 22_050) - 0.5} for count in frames]
        data = GPUDataset(samples, {"audio": Field(storage_dtype=torch.int16)}, device="cpu")
        log_mel = LogMel(name, sample_rate=rate)
        peers = [
            torch.utils.data.DataLoader(
                samples, BATCH_SIZE, True, collate_fn=by_hand(log_mel), num_workers=n, persistent_workers=n > 0
            )
            for n in (0, os.cpu_count() or 1)
        ]
        ours, *theirs = best_microseconds(DataLoader(data, BATCH_SIZE, True, transform=log_mel), *peers)
        print(
            f"{name}: {min(theirs) / ours:.2f} times as fast as torch ({ours / 1000:.1f} ms a batch; torch "
            f"{theirs[0] / 1000:.1f}, and {theirs[1] / 1000:.1f} with workers); "
            f"peak memory {peak_over_batch(data, log_mel):.2f} times the batch"
        )
    steps = {"the gather alone": None, "SpeedPerturb": SpeedPerturb(), "AddNoise": AddNoise(data)}
    times = best_microseconds(*(DataLoader(data, BATCH_SIZE, True, transform=step) for step in steps.values()))
    print("; ".join(f"{name}: {each / 1000:.1f} ms" for name, each in zip(steps, times, strict=True)))


if __name__ == "__main__":
    main(*sys.argv[1:])
