"""Made-up corpora shaped like real ones, and the collate that a careful user would write by hand."""

import dataclasses
import pickle
import random
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from gpuloader import Field
from gpuloader._tools.bench import augmentation
from gpuloader._tools.bench.chain import FIELDS, Augmentation, Chain

Sample = dict[str, Any]
_HOP, _WINDOW = 256, 32


@dataclasses.dataclass(frozen=True)
class Spread:
    """A distribution of lengths. The larger a side's `tail`, the closer its lengths keep to the median."""

    shortest: int
    median: int
    longest: int
    tails: tuple[float, float]

    def lengths(self, count: int) -> list[int]:
        position = np.linspace(-1, 1, count)
        below = (self.median - self.shortest) * np.abs(position) ** self.tails[0]
        above = (self.longest - self.median) * np.abs(position) ** self.tails[1]
        lengths = np.rint(self.median + np.where(position < 0, -below, above)).astype(np.int64)
        return [int(length) for length in np.random.default_rng(0).permutation(lengths)]


@dataclasses.dataclass(frozen=True)
class Workload:
    """A kind of data to make up, and what every loader is to do with it."""

    description: str
    spread: Spread
    samples: int
    batch_size: int
    sample: Callable[[int, int], Sample]
    """Makes a sample from its index and its length."""
    fields: dict[str, Field]
    """Every field of numbers. The others are collated as lists."""
    crop: dict[str, int] | None = None
    augmented: bool = False
    """Whether `x` is normalised and then masked."""
    chain: Chain | None = None
    """The steps that turn `audio` into the log-mels that are delivered."""


@dataclasses.dataclass(eq=False, repr=False)
class InMemory(Dataset[Sample]):
    """Samples held in memory, which is the best case for torch's loader. The other attributes are as in `Workload`."""

    samples: list[Sample]
    fields: dict[str, Field]
    crop: dict[str, int] | None = None
    augmented: bool = False
    chain: Chain | None = None

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Sample:
        return self.samples[index]

    def __getstate__(self) -> bytes:
        """Give a spawned worker plain bytes, since sending each tensor would cost a file descriptor."""
        return pickle.dumps(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))

    def collate(self, samples: Sequence[Sample]) -> Sample:
        """Make a batch as a careful user would by hand. An audio chain has its own collate, in `audio_collate.py`."""
        if self.crop:
            return crop_at(samples, [random.randint(0, max(0, each["mel"].shape[1] - _WINDOW)) for each in samples])
        if self.augmented:
            samples = [{"x": augmentation.one_sample(sample["x"])} for sample in samples]
        return pad_fields(self.fields, samples)

    def lengths_of(self, name: str) -> torch.Tensor:
        axis = self.axes[name]
        return torch.tensor([each.shape[axis] for each in self.column(name)])

    def column(self, name: str) -> list[Any]:
        return [sample[name] for sample in self.samples]

    @property
    def axes(self) -> dict[str, int]:
        """The ragged axis of each field that has just one, counted from the first axis."""
        axes = {name: field.axis for name, field in self.fields.items() if isinstance(field.axis, int)}
        return {name: axis % self.samples[0][name].ndim for name, axis in axes.items()}

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for sample in self.samples for value in sample.values() if torch.is_tensor(value))


class Corpus(InMemory):
    """A workload's sample for each of `lengths`."""

    def __init__(self, workload: Workload, lengths: Sequence[int]) -> None:
        self.workload, self.lengths = workload, lengths
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            samples = [workload.sample(index, length) for index, length in enumerate(lengths)]
        super().__init__(samples, workload.fields, workload.crop, workload.augmented, workload.chain)

    def __reduce__(self) -> tuple[Any, ...]:
        """Let a spawned worker make the samples again, in place of receiving them."""
        return Corpus, (self.workload, self.lengths)


def pad_fields(fields: Mapping[str, Field], samples: Sequence[Sample]) -> Sample:
    """Pad the sequences and add their lengths, stack the other numbers, and list the objects."""
    batch: Sample = {}
    for name in samples[0]:
        values, field = [sample[name] for sample in samples], fields.get(name)
        if field is None:
            batch[name] = values
        elif field.axis is None:
            batch[name] = torch.stack(values) if torch.is_tensor(values[0]) else torch.tensor(values)
        else:
            batch[name], lengths = _pad(values, field.axis, field.pad_value or 0)
            if field.lengths is not False and not field.aligned_with:
                batch[f"{name}_lengths"] = torch.tensor(lengths)
    return batch


def _pad(tensors: list[torch.Tensor], axis: Any, value: Any) -> tuple[torch.Tensor, list[Any]]:
    """Return the padded batch, and each sample's length on the ragged axis, or its lengths on the two."""
    if isinstance(axis, tuple):
        out = tensors[0].new_full((len(tensors), *map(max, zip(*(each.shape for each in tensors), strict=True))), value)
        for at, tensor in enumerate(tensors):
            out[at][tuple(slice(size) for size in tensor.shape)] = tensor
        return out, [[tensor.shape[each] for each in axis] for tensor in tensors]
    lengths, shape = [tensor.shape[axis] for tensor in tensors], list(tensors[0].shape)
    if axis == 0:
        return pad_sequence(tensors, batch_first=True, padding_value=value), lengths
    shape[axis], whole = max(lengths), (slice(None),) * (axis % len(shape))
    out = tensors[0].new_full((len(tensors), *shape), value)
    for at, (tensor, length) in enumerate(zip(tensors, lengths, strict=True)):
        out[(at, *whole, slice(length))] = tensor
    return out, lengths


def _speech(index: int, frames: int, bins: int = 80) -> Sample:
    gate = torch.zeros(frames)
    gate[-1:] = 1
    return {
        "mel": torch.rand(bins, frames),
        "text": torch.randint(1, 148, (1 + frames * 7 // 40,)),
        "gate": gate,
        "speaker": index % 100,
        "name": f"clip-{index:06d}",
    }


def _six_fields(index: int, frames: int, bins: int = 80) -> Sample:
    return {**_speech(index, frames, bins), "pitch": torch.rand(frames)}


def _clip(index: int, frames: int) -> Sample:
    mel = torch.rand(80, frames)
    mel[0] = torch.arange(frames)
    return {"mel": mel, "audio": torch.rand(frames * _HOP)}


def crop_at(samples: Sequence[Sample], starts: Sequence[int]) -> Sample:
    """Make a batch of the vocoder's windows, which begin at these frames."""
    mels = [sample["mel"][:, start : start + _WINDOW] for sample, start in zip(samples, starts, strict=True)]
    audio = [
        each["audio"][start * _HOP : (start + _WINDOW) * _HOP] for each, start in zip(samples, starts, strict=True)
    ]
    lengths = torch.tensor([mel.shape[1] for mel in mels])
    return {"mel": _stack(mels, _WINDOW), "audio": _stack(audio, _WINDOW * _HOP), "mel_lengths": lengths}


def _stack(tensors: Sequence[torch.Tensor], width: int) -> torch.Tensor:
    return torch.stack(
        [each if each.shape[-1] == width else pad(each, (0, width - each.shape[-1])) for each in tensors]
    )


def _mel(index: int, frames: int, bins: int = 80) -> Sample:
    return {"x": torch.rand(bins, frames)}


def _time_first(index: int, frames: int) -> Sample:
    return {"x": torch.rand(frames, 80)}


def _tokens(index: int, length: int) -> Sample:
    return {"x": torch.randint(1, 148, (length,))}


def _audio(description: str, chain: Chain) -> Workload:
    return Workload(description, _FRAMES, 320, 32, chain.clip, FIELDS, chain=chain)


_FRAMES = Spread(96, 583, 870, (1.9, 1.15))
_DIGITS = Spread(15, 42, 229, (2.0, 14.0))
_TEXT = Spread(12, 102, 188, (2.0, 2.4))
_FIRST, _LAST = {"x": Field(axis=0)}, {"x": Field(axis=-1)}
_SPEECH = {
    "mel": Field(axis=-1, pad_value=-11.5),
    "text": Field(axis=0),
    "gate": Field(axis=0, pad_value=1, aligned_with="mel"),
    "speaker": Field(),
}
_SIX = {**_SPEECH, "pitch": Field(axis=0, aligned_with="mel")}
_CLIP = {"mel": Field(axis=-1), "audio": Field(axis=0, aligned_with="mel", rate=_HOP)}
_CLIP_NAMES = "32 frames of mel [80, T], with 8,192 of audio"
_SIX_NAMES = "text, gate, pitch, speaker, name"

WORKLOADS = {
    "ljspeech": Workload("mel [80, T], text, gate, speaker, name", _FRAMES, 2048, 32, _speech, _SPEECH),
    "tts": Workload("float32 [80, T]", _FRAMES, 2048, 32, _mel, _LAST),
    "asr": Workload("float32 [T, 80]", _FRAMES, 2048, 32, _time_first, _FIRST),
    "keywords": Workload("float32 [40, T]", _DIGITS, 3000, 64, partial(_mel, bins=40), _LAST),
    "tokens": Workload("int64 [T]", _TEXT, 13100, 256, _tokens, _FIRST),
    "six-fields": Workload(f"mel [80, T], {_SIX_NAMES}", _FRAMES, 2048, 32, _six_fields, _SIX),
    "tiny": Workload(
        f"mel [2, T], {_SIX_NAMES}", Spread(2, 5, 8, (1, 1)), 8192, 32, partial(_six_fields, bins=2), _SIX
    ),
    "vocoder": Workload(_CLIP_NAMES, _FRAMES, 1024, 16, _clip, _CLIP, {"mel": _WINDOW}),
    "augmented": Workload("float32 [80, T], normalised and masked", _FRAMES, 2048, 32, _mel, _LAST, augmented=True),
    "speech": _audio("16 kHz audio to augmented Kaldi log-mels", Chain("kaldi", 16_000, Augmentation())),
    "log-mel": _audio("22,050 Hz audio to Tacotron2's log-mels", Chain("tacotron2", 22_050)),
}
