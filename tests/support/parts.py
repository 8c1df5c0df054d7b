"""Samples with a field of every kind, and the same saved as several files."""

import itertools

import torch

from gpuloader import Field, GPUDataset
from tests.support import oracle

FIELDS = {"ids": Field(storage_dtype=torch.int16), "grid": Field(axis=(0, 1))}


def samples(count):
    generator = torch.Generator().manual_seed(count)
    return [
        {
            "mel": torch.randn(4, 5 if n < 4 else 2 + n * 7 % 11, generator=generator),
            "ids": torch.arange(n % 3 * 9) + n,
            "grid": torch.randn(1 + n % 3, 2 + n % 2, generator=generator),
            "vector": torch.randn(6, generator=generator),
            "label": torch.tensor(n),
            "text": f"sample {n}",
        }
        for n in range(count)
    ]


def expected(samples, indices):
    column = {name: [samples[index][name] for index in indices] for name in samples[0]}
    return {
        "mel": oracle.pad(column["mel"], (1,)),
        "ids": oracle.pad(column["ids"]),
        "grid": oracle.pad(column["grid"], (0, 1)),
        "vector": torch.stack(column["vector"]),
        "label": torch.stack(column["label"]),
        "text": column["text"],
        "mel_lengths": torch.tensor([each.shape[1] for each in column["mel"]]),
        "ids_lengths": torch.tensor([len(each) for each in column["ids"]]),
        "grid_lengths": torch.tensor([each.shape for each in column["grid"]]),
    }


def saved_in_parts(samples, folder, cuts, fields=FIELDS):
    paths = [folder / f"part{n}" for n in range(len(cuts) - 1)]
    for path, (start, stop) in zip(paths, itertools.pairwise(cuts), strict=True):
        GPUDataset(samples[start:stop], fields).save(path)
    return paths
