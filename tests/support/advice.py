"""Following an error's advice to the letter."""

import re

import pytest
import torch

from gpuloader import DataError, Field, GPUDataset


def refusal(function):
    with pytest.raises(DataError) as caught:
        function()
    return str(caught.value)


def evaluated(code, **names):
    return eval(code, {"torch": torch, "Field": Field, "GPUDataset": GPUDataset, **names})


def advised_fields(function):
    """Each `fields={...}` that the error of `function` quotes."""
    found = [evaluated(each) for each in re.findall(r"fields=(\{.*?\)\})", refusal(function))]
    assert found
    return found
