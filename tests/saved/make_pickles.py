"""What pickles-0.1.0.zip holds. The samples and options may never change.

To make the file again, copy this one into a checkout of 0.1.0, and run `python -m tests.saved.make_pickles` there.
"""

import io
import pickle
import zipfile
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils.data import ConcatDataset, Subset

from gpuloader import DataLoader, Field, GPUDataset

ARCHIVE = Path(__file__).with_name("pickles-0.1.0.zip")
LENGTHS = (3, 1, 4, 2)


class Pair(NamedTuple):
    ids: torch.Tensor
    weight: torch.Tensor


class Tagged(GPUDataset):
    def __init__(self, tag):
        super().__init__(SPEECH, SPEECH_FIELDS, device="cpu")
        self.tag = tag


def ramp(*shape):
    return torch.arange(1.0, 1 + torch.Size(shape).numel()).view(shape)


SPEECH = [{"mel": ramp(2, n), "speaker": torch.tensor(n), "text": "é" * n} for n in LENGTHS]
SPEECH_FIELDS = {"mel": Field(pad_value=-1, storage_dtype=torch.float16), "speaker": Field(device="cpu")}
TUPLES = [(ramp(n), ramp(n, 5 - n), torch.tensor(n)) for n in LENGTHS]
NESTED = [{"target": {"mel": ramp(n, 2)}, "pair": Pair(torch.arange(n), torch.tensor(n / 2))} for n in LENGTHS]


def speech():
    return GPUDataset(SPEECH, SPEECH_FIELDS, device="cpu", memory_limit=12345)


def tuples():
    fields = {"x": Field(pad_side="left"), "grid": Field(axis=(0, 1)), "y": Field(device="cpu")}
    outputs = ("y", "x", "x_lengths", "grid", "sample_index")
    return GPUDataset(TUPLES, fields, names=("x", "grid", "y"), outputs=outputs, device="cpu")


def nested():
    return GPUDataset(NESTED, device="cpu")


def used():
    data = speech()
    list(DataLoader(data, 2, shuffle=True))
    data.batch([0, 1])
    data.collate(SPEECH)
    return data


def closed():
    with speech() as data:
        return data


def empty():
    return GPUDataset([], SPEECH_FIELDS, device="cpu")


def loaded():
    return GPUDataset.load(
        Path(__file__).with_name("version1.safetensors"), {"audio": Field(pad_value=7)}, device="cpu"
    )


def combined():
    data = speech()
    return ConcatDataset([Subset(data, [2, 0]), data])


MAKERS = {
    **{make.__name__: make for make in (speech, tuples, nested, used, closed, empty, loaded, combined)},
    "subclass": lambda: Tagged("train"),
    "speech batch": lambda: speech().batch([2, 0]),
    "tuples batch": lambda: tuples().batch([2, 0]),
    "nested batch": lambda: nested().batch([2, 0]),
}


def write():
    made = {name: make() for name, make in MAKERS.items()}
    made["loaded"]._store._path = "version1.safetensors"  # Relative, so that it is found on any machine.
    made["collate"] = used().collate
    made["cropping collate"] = DataLoader(speech(), 2, crop={"mel": 1}).collate_fn
    with zipfile.ZipFile(ARCHIVE, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, value in made.items():
            torch.save(value, saved := io.BytesIO())
            archive.writestr(f"{name}.pt", saved.getvalue())
            archive.writestr(f"{name}.pickle", pickle.dumps(value, 4))


if __name__ == "__main__":
    from tests.saved import make_pickles  # So that the pickles name this module, not `__main__`.

    make_pickles.write()
