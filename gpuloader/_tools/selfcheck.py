"""The checks of `gpuloader doctor`: every executor and home on this machine, against a plain loop."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from gpuloader import DataLoader, Field, GPUDataset, _runtime
from gpuloader._kernels import executors
from gpuloader._tools.bench import plain_loop
from gpuloader._tools.bench.chain import Chain
from gpuloader._tools.bench.workloads import Sample, pad_fields
from gpuloader.transforms import AddNoise, LogMel, Normalize, SpecAugment, SpeedPerturb

_LENGTHS = (97, 1, 870, 0, 583, 256, 33)
_BATCHES = ([2, 0, 4], [1, 3], [6, 5, 2, 2], [4], [0, 1, 3, 6] * 130)
_FIELDS = {
    "mel": Field(axis=1, pad_value=-11.5, pad_side="right", lengths=False),
    "frames": Field(axis=0, pad_side="right", batch_first=False, storage_dtype=torch.float16, lengths=False),
    "steps": Field(axis=1, pad_side="right", batch_first=False, lengths=False),
    "tokens": Field(axis=0, pad_value=-1, pad_side="left", storage_dtype=torch.int16, lengths_device="same"),
    "audio": Field(axis=0, pad_side="right", storage_dtype=torch.int16, lengths=False),
    "speaker": Field(),
}


def checks(device: torch.device) -> Iterator[dict[str, str | None]]:
    """Yield a line of `doctor`'s report for each executor and home of `device`."""
    homes = ["host"] if device.type == "cpu" else ["device", *["pinned"] * _runtime.is_cuda(device), "host"]
    for executor in executors.available(device):
        for home in homes:
            try:
                with executors.using(executor, device):
                    problem = _problem(device, home)
            except Exception as error:  # Whatever goes wrong belongs in the report.
                problem = f"{type(error).__name__}: {error}"
            yield {"device": str(device), "executor": executor.name, "home": home, "problem": problem}


def _problem(device: torch.device, home: Any) -> str | None:
    """Run every check with fields in this home, and describe the first that fails."""
    with contextlib.ExitStack() as datasets:

        def stored(samples: list[Sample], **fields: Field) -> GPUDataset:
            fields = {name: dataclasses.replace(field, home=home) for name, field in fields.items()}
            return datasets.enter_context(GPUDataset(samples, fields, device=device, progress=False))

        samples = [_sample(length) for length in _LENGTHS]
        data = stored(samples, **_FIELDS)
        loader = DataLoader(data, batch_sampler=_BATCHES, generator=torch.Generator())
        for indices, batch in zip(_BATCHES, loader, strict=True):
            for name, expected in _plain_loop([samples[index] for index in indices]).items():
                found = batch[name]
                if (found.device.type, found.dtype) != (device.type, expected.dtype):
                    return f"field {name!r} is {found.dtype} on {found.device}"
                if not torch.equal(found.cpu(), expected):
                    return f"field {name!r} differs from the plain loop in a batch of {len(indices)}"
        return _problem_in_transforms(data, samples) or _problem_in_rows(stored, samples) or _problem_in_audio(stored)


def _problem_in_rows(stored: Callable[..., GPUDataset], samples: Sequence[Sample]) -> str | None:
    numbered = [{"mel": sample["mel"], "number": at} for at, sample in enumerate(samples)]
    (batch,) = DataLoader(stored(numbered, mel=Field(axis=1, pad_value=-1)), len(samples), row_length=1000)
    mels, real = [samples[at]["mel"] for at in batch["number"].tolist()], batch["mel_segments"].cpu() > 0
    steps, positions = batch["mel"].cpu().mT, torch.cat([torch.arange(mel.shape[1], device="cpu") for mel in mels])
    right = torch.equal(steps[real], torch.cat(mels, 1).T) and bool((steps[~real] == -1).all())
    if right and torch.equal(batch["mel_positions"].cpu()[real], positions):
        return None
    return "field 'mel' differs from the plain loop in rows"


def _problem_in_transforms(data: GPUDataset, samples: Sequence[Sample]) -> str | None:
    """Check `Normalize` and `SpecAugment`. Masks are written as infinities, which tells them from values."""
    masks = SpecAugment("mel", freq_masks=1, freq_width=3, value=-math.inf)
    (batch,) = DataLoader(data, len(samples), seed=0, transform=[Normalize("mel"), masks, Normalize("frames")])
    plain = _plain_loop(samples)
    for name, found, expected in (
        ("mel", batch["mel"].cpu().mT, plain["mel"].mT),
        ("frames", batch["frames"].cpu().transpose(0, 1), plain["frames"].transpose(0, 1)),
    ):
        for at, length in enumerate(_LENGTHS):
            real, masked = expected[at, :length], found[at, :length].isinf()
            real.copy_(plain_loop.normalised(real))
            if name == "mel":
                real.masked_fill_(masked.all(0) | masked.all(1, keepdim=True), -math.inf)
        if not (torch.allclose(found, expected, atol=1e-4) and 0 < batch["mel"].isinf().float().mean() < 0.3):
            return f"field {name!r} differs from the plain loop after the built-in transforms"
    return None


def _problem_in_audio(stored: Callable[..., GPUDataset]) -> str | None:
    """Hold each transform to what a plain loop makes of its input. The noise is constant, so no draw matters."""
    waves = [np.sin(np.arange(n) / 3) * np.hanning(n) / 2 for n in (2000, 0, 700)]
    pcm, recipes = Field(storage_dtype=torch.int16), {name: Chain(name, 16_000) for name in ("kaldi", "tacotron2")}
    data = stored([{"audio": wave.astype(np.float32)} for wave in waves], audio=pcm)
    hum = stored([{"audio": np.full(n, 0.5, np.float32)} for n in (9, 3000)], audio=pcm)
    steps = [SpeedPerturb(speeds=[0.9]), AddNoise(hum, snr_db=20, p=1)]
    steps += [LogMel(name, sample_rate=16_000, out=name) for name in (*recipes, "whisper")]
    (batch,) = (each.cpu() for each in DataLoader(data, len(waves), seed=0, transform=steps))
    for at, wave in enumerate(waves):
        found, length = batch["audio"][at].double().numpy(), round(len(wave) / 0.9)
        expected = np.zeros(len(found))
        if length:
            expected[:length] = plain_loop.with_noise(plain_loop.played(wave, 0.9)[:length], [1.0], 20)
        if not np.allclose(found, expected, rtol=0, atol=1e-3):
            return "field 'audio' differs from the plain loop after SpeedPerturb and AddNoise"
        for name, chain in recipes.items():
            mel = (batch[name][at] if chain.recipe.time_first else batch[name][at].T).double().numpy()
            real = plain_loop.log_mel(chain, found[:length]) if length else mel[:0]
            # As energies, since the logarithm of a nearly empty bin is mostly rounding.
            is_near = np.allclose(np.exp(mel[: len(real)]), np.exp(real), 1e-2, 1e-5 * np.exp(real.max(initial=0)))
            if not is_near or mel[len(real) :].any():
                return f"the {name} log-mels differ from the plain loop"
        lowest, peak = (float(each) for each in batch["whisper"][at].aminmax())
        if not math.isclose(lowest, max(peak - 2, -1.5), abs_tol=1e-4) or (peak > 0) != (length > 0):
            return "Whisper's log-mels do not keep to their range"
    return None


def _sample(length: int) -> Sample:
    values = (torch.arange(8 * length, device="cpu") * 31 + length) % 2000 - 1000  # float16 and int16 hold these.
    return {
        "mel": values.float().view(8, length),
        "frames": values.float().view(length, 8),
        "steps": values.float().view(8, length),
        "tokens": values[:length],
        "audio": values[:length].float() / 1024,
        "speaker": torch.tensor(length, device="cpu"),
    }


def _plain_loop(samples: Sequence[Sample]) -> Sample:
    """Return the batch that `_FIELDS` ask for, from the benchmark's collate, which pads batch-first on the right."""
    with torch.device("cpu"):
        batch = pad_fields(_FIELDS, [{**sample, "tokens": sample["tokens"].flip(0)} for sample in samples])
    time_major = {"frames": batch["frames"].movedim(1, 0), "steps": batch["steps"].movedim(2, 0)}
    return {**batch, **time_major, "tokens": batch["tokens"].flip(1)}
