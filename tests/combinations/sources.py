"""The samples of the test of combinations, and the ways to make a dataset of them."""

import functools
import io
import json
import pickle

import numpy as np
import pytest
import torch

from gpuloader import Field, GPUDataset
from gpuloader.sources import read

RATE = 4
"""The steps of `audio` to each step of `mel`."""
STEP = {"mel": 1, "gate": 1, "audio": 1 / 128}
"""In these fields, step `t` holds values from `t * STEP` up to the next step's, so a crop shows where it began."""


@functools.cache
def samples(lengths, axis):
    """Return a sample for each length of `mel`. float16 holds `mel` exactly, and 16 bits hold `audio`."""
    generator = torch.Generator().manual_seed(0)

    def rising(name, steps, width=1):
        fractions = torch.randint(32, (steps, width), generator=generator) / 32
        return (torch.arange(steps)[:, None] + fractions) * STEP[name]

    return [
        {
            "number": torch.tensor(number),
            "mel": rising("mel", length, 3).movedim(0, axis).contiguous(),
            "gate": rising("gate", length)[:, 0],
            "audio": rising("audio", RATE * length)[:, 0],
            "ids": torch.randint(1, 999, ((5 * number + 2) % 7,), generator=generator),
            "text": f"sample {number}",
        }
        for number, length in enumerate(lengths)
    ]


def axes(fields):
    return {name: Field(axis=field.axis) for name, field in fields.items()}


def storage(fields):
    """Return just those of the fields' options that a loader cannot change."""
    names = "axis", "dtype", "storage_dtype", "home", "device"
    return {name: Field(**{option: getattr(field, option) for option in names}) for name, field in fields.items()}


def arrays(sample):
    return {name: value if name == "text" else value.numpy() for name, value in sample.items()}


def arrow(samples):
    pa = pytest.importorskip("pyarrow")
    floats = pa.list_(pa.float32())
    types = {"mel": pa.list_(floats), "gate": floats, "audio": floats, "ids": pa.list_(pa.int64())}
    rows = [{name: np.asarray(value).tolist() for name, value in sample.items()} for sample in samples]
    return pa.table({name: pa.array([row[name] for row in rows], types.get(name)) for name in rows[0]})


def frame(samples):
    return pytest.importorskip("pandas").DataFrame(
        [{**arrays(each), "number": int(each["number"])} for each in samples]
    )


def parquet(samples, folder):
    pytest.importorskip("pyarrow.parquet").write_table(arrow(samples), folder / "all.parquet", row_group_size=5)
    return read(folder / "all.parquet")


def manifest(samples, folder):
    """Write each `mel` to a file, and the other fields into the JSON Lines that name those files."""
    with open(folder / "all.jsonl", "w") as file:
        for at, sample in enumerate(samples):
            np.save(folder / f"{at}.npy", sample["mel"].numpy())
            row = {name: np.asarray(value).tolist() for name, value in sample.items()}
            print(json.dumps({**row, "mel": f"{at}.npy"}), file=file)
    return read(folder / "all.jsonl")


def tars(samples, folder):
    """Write the arrays and the recording of each sample into two tars, and the rest into the JSON Lines for them."""
    from tests.support.audio import encoded
    from tests.support.tars import tar

    shards = [{}, {}]
    with open(folder / "all.jsonl", "w") as file:
        for at, sample in enumerate(samples):
            row = {"number": int(sample["number"]), "audio": f"{at}.wav", "text": sample["text"]}
            shards[at % 2][row["audio"]] = encoded((sample["audio"] * 32768).short().numpy())
            for name in ("mel", "gate", "ids"):
                np.save(data := io.BytesIO(), sample[name].numpy())
                row[name] = f"{at}_{name}.npy"
                shards[at % 2][row[name]] = data.getvalue()
            print(json.dumps({name: row[name] for name in sample}), file=file)
    paths = [tar(folder / f"{at}.tar", members) for at, members in enumerate(shards) if members]
    return read(folder / "all.jsonl", tars=paths, audio=True)


def saved(data, folder, name="all"):
    data.save(folder / name)
    return folder / name


def parts(samples, folder, fields):
    """Save the samples as up to three files, with no option but their axes."""
    pieces = filter(None, (samples[:1], samples[1:6], samples[6:]))
    return [saved(GPUDataset(piece, axes(fields)), folder, f"part{at}") for at, piece in enumerate(pieces)]


def mapped(samples, fields):
    """Return a dataset whose `mel` and `ids` were computed by `map`."""
    halved = [{**each, "mel": each["mel"] / 2, "ids": each["ids"] - 1} for each in samples]
    data = GPUDataset(halved, axes(fields))
    return data.map(lambda batch: {"mel": batch.mel * 2, "ids": batch.ids + 1}, batch_size=5)


def mapped_by_inputs(samples, fields):
    """Return a dataset whose `mel` and `text` were computed by two calls of `map`, each of which read one field."""
    changed = [{**each, "mel": each["mel"] / 2, "text": each["text"].upper()} for each in samples]
    data = GPUDataset(changed, axes(fields)).map(lambda batch: {"mel": batch.mel * 2}, inputs=["mel"], batch_size=5)
    return data.map(lambda batch: {name: [text.lower() for text in batch[name]] for name in batch}, inputs=["text"])


def unpickled(data):
    return pickle.loads(pickle.dumps(data))
