"""torch's loader with a plain-loop collate, ours over resident data and ours streaming give the same values."""

import collections
import dataclasses
import functools
import types

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, Subset

from gpuloader import DataLoader, Field, GPUDataset
from tests.support import oracle

COUNT = 7
LEAVES = {
    "number": lambda rng: int(rng.integers(-9, 9)),
    "float": lambda rng: float(rng.normal()),
    "text": lambda rng: f"{rng.integers(99)}.wav",
    "words": lambda rng: ["word"] * int(rng.integers(2)),
    "fixed": lambda rng: torch.from_numpy(rng.normal(size=(2, 3))).float(),
    "tokens": lambda rng: rng.integers(9, size=rng.integers(1, 5)).tolist(),
    "frames": lambda rng: rng.normal(size=(rng.integers(4), 2)).astype("f4"),
    "mel": lambda rng: torch.from_numpy(rng.normal(size=(rng.integers(4), 3))).T,
}
AXES = {"tokens": 0, "frames": 0, "mel": 1}
MAPPINGS = {
    "dict": dict,
    "ordered": collections.OrderedDict,
    "user": collections.UserDict,
    "proxy": types.MappingProxyType,
    "dataclass": lambda items: _dataclass(tuple(items))(**items),
}
TUPLES = {"tuple": lambda items: tuple(items.values()), "named": lambda items: _namedtuple(tuple(items))(**items)}
_dataclass = functools.cache(lambda names: dataclasses.make_dataclass("Record", names))
_namedtuple = functools.cache(lambda names: collections.namedtuple("Row", names))


def containers(children):
    return st.tuples(st.sampled_from([*MAPPINGS, *TUPLES]), st.lists(children, min_size=1, max_size=3))


structures = containers(st.recursive(st.sampled_from(list(LEAVES)), containers, max_leaves=4))


def keys_of(node):
    return [str(at) if node[0] == "tuple" else f"k{at}" for at in range(len(node[1]))]


def sample_of(node, rng):
    if isinstance(node, str):
        return LEAVES[node](rng)
    return {**MAPPINGS, **TUPLES}[node[0]](
        {key: sample_of(child, rng) for key, child in zip(keys_of(node), node[1], strict=True)}
    )


def leaves(node, values, prefix=""):
    """Each leaf's dotted name and kind, and its value in each of `values`."""
    if isinstance(node, str):
        yield prefix[:-1], node, values
        return
    for at, (key, child) in enumerate(zip(keys_of(node), node[1], strict=True)):
        inner = [
            vars(each)[key] if dataclasses.is_dataclass(each) else each[at if node[0] in TUPLES else key]
            for each in values
        ]
        yield from leaves(child, inner, f"{prefix}{key}.")


def plain_collate(structure, samples):
    batch = {}
    for name, kind, values in leaves(structure, samples):
        if kind in ("text", "words"):
            batch[name] = values
        else:
            tensors = [torch.as_tensor(each, dtype=torch.float64 if kind == "float" else None) for each in values]
            batch[name] = oracle.pad(tensors, (AXES[kind],), -1) if kind in AXES else torch.stack(tensors)
    return batch


def holds_a_store(data):
    """Tell whether torch's hook for fetching a batch would lead from `data` to the hook of a `GPUDataset`."""
    while isinstance(data, Reversed):
        data = data.inner
    while isinstance(data, Subset):
        data = data.dataset
    return isinstance(data, GPUDataset)


class Reversed:
    """It forwards every other attribute, torch's hook for fetching a batch included."""

    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[len(self) - 1 - index]

    def _ask(self, name):
        if name == "__getitems__" and not holds_a_store(self.inner):
            raise AttributeError(name)  # Over a Subset of anything else, torch itself would skip this wrapper.
        return getattr(self.inner, name)

    __getattr__ = _ask


WRAPPERS = {
    "subset": lambda data: Subset(data, [*range(0, len(data), 2), 0]),
    "twice": lambda data: ConcatDataset([data, data]),
    "reversed": Reversed,
}


@settings(max_examples=150)
@given(
    structure=structures,
    wrappers=st.lists(st.sampled_from(list(WRAPPERS)), max_size=3),
    batch_size=st.integers(1, 4),
    seed=st.integers(0, 99),
)
def test_over_random_structures_and_wrappers(structure, wrappers, batch_size, seed):
    rng = np.random.default_rng(seed)
    samples = [sample_of(structure, rng) for _ in range(COUNT)]
    every = list(leaves(structure, samples))
    for _, _, values in (leaf for leaf in every if leaf[1] == "words"):
        values[-1].append("last")  # With no word at all, nothing tells text from numbers.
    fields = {name: Field(axis=AXES[kind], pad_value=-1) for name, kind, _ in every if kind in AXES}
    stored = GPUDataset(samples, fields, device="cpu")

    def epoch(kind, data, **options):
        wrapped = functools.reduce(lambda inner, name: WRAPPERS[name](inner), wrappers, data)
        return list(kind(wrapped, batch_size, True, generator=torch.Generator().manual_seed(seed), **options))

    expected = epoch(torch.utils.data.DataLoader, samples, collate_fn=functools.partial(plain_collate, structure))
    resident = epoch(DataLoader, stored, collate_fn=stored.collate if "reversed" in wrappers else None)
    for found in (resident, epoch(DataLoader, samples, fields=fields, device="cpu")):
        oracle.assert_same([{name: batch[name] for name, _, _ in every} for batch in found], expected)
