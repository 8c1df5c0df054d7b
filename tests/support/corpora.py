"""Small datasets that several test files use."""

import dataclasses

import torch

from gpuloader import Field, GPUDataset
from tests.support import oracle

FIELDS = {"mel": Field(axis=-1, pad_value=-11.5), "speaker": Field(device="cpu")}


def utterances(count=10, first=0):
    generator = torch.Generator().manual_seed(first)
    return [
        {"mel": torch.randn(4, 1 + number * 7 % 13, generator=generator), "speaker": number, "path": f"{number}.npy"}
        for number in range(first, first + count)
    ]


def resident(count=10, first=0, **options):
    return GPUDataset(utterances(count, first), FIELDS, **{"device": "cpu", **options})


def homed(home, count=10, first=0, **options):
    """On the accelerator, with the mels stored in `home`."""
    fields = {**FIELDS, "mel": dataclasses.replace(FIELDS["mel"], home=home)}
    return GPUDataset(utterances(count, first), fields, **options)


def collated(samples):
    """The batch that `FIELDS` should give."""
    return {
        "mel": oracle.pad([sample["mel"] for sample in samples], (1,), -11.5),
        "speaker": torch.tensor([int(sample["speaker"]) for sample in samples], device="cpu"),
        "path": [sample["path"] for sample in samples],
        "mel_lengths": torch.tensor([sample["mel"].shape[1] for sample in samples], device="cpu"),
    }


def after_a_gap(rows, steps, device):
    """A dataset of one sample of so many steps, whose memory is never touched, and then `rows`, each `[planes, T]`."""
    data = GPUDataset([rows[0][:, :0], *rows], {"data": Field(axis=1)}, device=device)
    column, gap = data._store.column("data"), len(rows[0]) * steps
    values = torch.empty(gap + len(column.values), dtype=rows[0].dtype, device=device)
    values[gap:] = column.values
    column.offsets[1:] += steps
    data.upload()
    data._store.column("data").values = values  # An upload replaces the column.
    return data
