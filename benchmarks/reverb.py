"""`Reverb` on the CPU, beside scipy's `fftconvolve` on each clip.

Run it as `python -m benchmarks.reverb [FOLDER_OF_LENGTHS]`. Both sides start from resident float32 clips, give every
clip a response, shift and scale the result, and deliver a padded batch. Both use one thread, as scipy's FFT does.
"""

import sys
from collections.abc import Iterator

import numpy as np
import scipy.signal
import torch

from benchmarks.pipeline import best_microseconds
from benchmarks.workloads import lengths_of
from gpuloader import DataLoader, Field, GPUDataset
from gpuloader._tools.bench.chain import Chain
from gpuloader.transforms import Reverb

BATCH_SIZE, CLIPS, RATE = 32, 128, 16_000


class ByScipy:
    """An epoch of batches, as a careful user would make them."""

    def __init__(self, clips: list[np.ndarray], response: np.ndarray) -> None:
        self._clips, self._response, self._peak = clips, response, int(response.argmax())

    def __iter__(self) -> Iterator[torch.Tensor]:
        for first in range(0, len(self._clips), BATCH_SIZE):
            clips = self._clips[first : first + BATCH_SIZE]
            batch = np.zeros((len(clips), max(map(len, clips))), np.float32)
            for out, clip in zip(batch, clips, strict=True):
                wet = scipy.signal.fftconvolve(clip, self._response)[self._peak :][: len(clip)]
                np.multiply(wet, np.sqrt(clip.dot(clip) / wet.dot(wet)), out=out[: len(clip)])
            yield torch.from_numpy(batch)


def compare(lengths: list[int], seconds: float) -> str:
    generator, steps = np.random.default_rng(0), int(seconds * RATE)
    clips = [generator.uniform(-0.5, 0.5, length).astype(np.float32) for length in lengths]
    response = (generator.uniform(-0.2, 0.2, steps) * np.exp(-6 * np.arange(steps) / steps)).astype(np.float32)
    response[80] = 1
    data, responses = (GPUDataset(each, {"data": Field(axis=0)}, device="cpu") for each in (clips, [response]))
    ours, theirs = DataLoader(data, BATCH_SIZE, transform=Reverb(responses, p=1)), ByScipy(clips, response)
    torch.testing.assert_close(list(ours), list(theirs), atol=1e-4, rtol=0)
    mine, scipys = (each / 1000 for each in best_microseconds(ours, theirs, rounds=5))
    return f"{scipys / mine:.2f} times as fast as scipy ({mine:.1f} ms a batch; scipy {scipys:.1f})"


def main(folder: str = "") -> None:
    torch.set_num_threads(1)
    speech = list(map(Chain("kaldi", RATE).steps_in, lengths_of("speech", folder)[:CLIPS]))
    corpora = {"speech": speech, "2 s crops": [2 * RATE] * CLIPS}
    for name, lengths in corpora.items():
        for seconds in (0.25, 1, 4):
            print(f"{name}, responses of {seconds} s: {compare(lengths, seconds)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
