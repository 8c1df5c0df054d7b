"""Random sequences of `map`, `write`, batches, `save` and `load`, held to plain lists of samples."""

import copy
import pickle

import numpy as np
import torch
from hypothesis import strategies as st

from gpuloader import DataLoader, Field, GPUDataset
from tests.support import oracle

STEPS = ["write", "write", "write", "map", "replace", "next", "next", "sample", "save", "pickle", "close", "upload"]
histories = st.tuples(st.integers(0, 2**16), st.lists(st.sampled_from(STEPS), min_size=3, max_size=14))
LAYOUTS = [{}, {"pad_side": "left"}, {"batch_first": False}, {"layout": "packed"}]


def collated(samples, name, layout):
    values = [sample[name] for sample in samples]
    if name != "x":
        return values if name == "text" else torch.stack(values)
    if "layout" in layout:
        return oracle.pack(values, 1)
    return oracle.pad(values, (1,), left="pad_side" in layout, batch_first="batch_first" not in layout)


class Model:
    def __init__(self, data, samples):
        self.data, self.samples, self.batches = data, copy.deepcopy(samples), iter(())


def play(history, folder, device, homes=("auto",)):
    seed, steps = history
    rng = np.random.default_rng(seed)

    def pick(choices):
        return choices[rng.integers(len(choices))]

    def sample(length):
        x = torch.from_numpy(rng.integers(-99, 99, (2, length)) / 128).float()
        return {"x": x, "label": torch.tensor(rng.integers(99)), "text": str(rng.random())}

    layout, samples = pick(LAYOUTS), [sample(length) for length in rng.integers(0, 6, 7)]
    fields = {
        "x": Field(axis=1, home=pick(homes), storage_dtype=pick([None, torch.float16, torch.int16]), **layout),
        "label": Field(home=pick(homes), storage_dtype=pick([None, torch.int16])),
    }
    models = [Model(GPUDataset(samples, fields, device=device), samples)]

    def check(batch, model, indices):
        for name in model.samples[0]:
            oracle.assert_same(batch[name], collated([model.samples[at] for at in indices], name, layout), name)

    for number, step in enumerate(steps):
        model, indices = pick(models), rng.integers(0, 7, rng.integers(1, 5)).tolist()
        if step == "write":
            new = [sample(model.samples[at]["x"].shape[1]) for at in indices]
            names, to = [name for name in new[0] if rng.random() < 0.6], pick(["cpu", device])
            values = {name: collated(new, name, layout) for name in names}
            values = {name: each if name == "text" else each.to(to) for name, each in values.items()}
            if "x" in values and rng.random() < 0.3:
                values["x"] = [each["x"].to(to) for each in new]
            model.data.write(indices, values)
            for at, each in zip(indices, new, strict=True):
                model.samples[at].update({name: each[name] for name in names})
        elif step == "map":
            added = [each | {"twice": each["label"] * 2} for each in model.samples]
            models.append(Model(model.data.map(lambda batch: {"twice": batch.label * 2}, batch_size=3), added))
        elif step == "replace":
            flipped = [each | {"x": each["x"].flip(0)} for each in model.samples]
            axis = 0 if "layout" in layout else 2 if "batch_first" in layout else 1
            models.append(Model(model.data.map(lambda batch, axis=axis: {"x": batch.x.flip(axis)}), flipped))
        elif step == "next":  # Half-way through an epoch, a batch may have been made early.
            if (found := next(model.batches, None)) is None:
                model.batches = enumerate(DataLoader(model.data, 2))
                found = next(model.batches)
            check(found[1], model, range(2 * found[0], min(7, 2 * found[0] + 2)))
        elif step == "sample":
            oracle.assert_same(model.data[indices[0]], model.samples[indices[0]])
            oracle.assert_same(model.data.values_of("label"), collated(model.samples, "label", layout))
        elif step == "save":
            model.data.save(folder / str(number))
            models += [Model(GPUDataset.load(folder / str(number), device=device), model.samples) for _ in range(2)]
        elif step == "pickle":
            models.append(Model(pickle.loads(pickle.dumps(model.data)), model.samples))
        elif step == "upload":
            model.data.upload()
        elif len(models) > 1:
            models.remove(model)
            model.data.close()
    for model in models:
        check(model.data.batch(range(7)), model, range(7))
