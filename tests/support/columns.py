"""Holding what a source's columns give to what its rows give."""

import warnings

import numpy as np
import torch

from gpuloader import GPUDataset
from tests.support import oracle


class Rows:
    """Hides a source's columns."""

    def __init__(self, source):
        self.source = source

    def __len__(self):
        return len(self.source)

    def __getitem__(self, index):
        return self.source[index]


def outcome(source, *arguments, **options):
    """All that can be seen of building a dataset: its error, or its warnings, options, samples and devices."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            data = GPUDataset(source, *arguments, **options)
        except (ValueError, TypeError, IndexError, OverflowError, RuntimeError) as error:
            return {"error": (type(error), str(error))}
    return {
        "warnings": [str(each.message) for each in caught if each.category is UserWarning],
        "fields": data.fields,
        "specs": data._stored.schema.specs,
        "origins": {name: column.origin for name, column in data._store.arrays.items()},
        "samples": [_plain(data[index]) for index in range(len(data))],
    }


def assert_as_rows(source, *arguments, rows=None, **options):
    """Returns the outcome."""
    found = outcome(source, *arguments, **options)
    assert found == outcome(Rows(source if rows is None else rows), *arguments, **options)
    return found


def _plain(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.device, oracle.bits(value).tolist()
    if isinstance(value, dict):
        return type(value), [(key, _plain(each)) for key, each in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [*map(_plain, value)]
    return type(value), repr(np.asarray(value) if hasattr(value, "getpixel") else value)
