"""Every public class, function and method has a docstring, with an entry for each argument."""

import functools
import importlib
import inspect
import re

import pytest
import torch

from gpuloader import DataLoader

TORCHS_ARGUMENTS = {*inspect.signature(torch.utils.data.DataLoader).parameters, "in_order"}


def is_ours(value):
    return (getattr(value, "__module__", None) or "").partition(".")[0] == "gpuloader"


def public_members(cls):
    """Yield the name and the function of each public method or property that gpuloader gives the class."""
    for name in (name for name in dir(cls) if not name.startswith("_")):
        member = inspect.getattr_static(cls, name)
        if isinstance(member, property | functools.cached_property):
            member = getattr(member, "fget", None) or member.func
        member = getattr(member, "__func__", member)
        if inspect.isfunction(member) and is_ours(member):
            yield name, member


def undocumented(value):
    """Return the arguments of a class or function that have no entry, or ["docstring"] if it has none at all."""
    if not (docstring := inspect.cleandoc(value.__doc__ or "")):
        return ["docstring"]
    if inspect.isclass(value):
        constructor = next(filter(is_ours, (value.__init__, value.__new__)), None)
        arguments = list(inspect.signature(constructor).parameters)[1:] if constructor else []
    else:
        arguments = [name for name in inspect.signature(value).parameters if name not in ("self", "cls")]
    entries = re.findall(r"^    \*{0,2}(\w+): \S", docstring.partition("Args:\n")[2].partition("\n\n")[0], re.MULTILINE)
    return [
        name for name in arguments if name not in entries and not (value is DataLoader and name in TORCHS_ARGUMENTS)
    ]


@pytest.mark.parametrize("package", ["gpuloader", "gpuloader.sources", "gpuloader.transforms", "gpuloader.lightning"])
def test_every_public_argument_has_an_entry(package):
    module = pytest.importorskip(package) if package.endswith("lightning") else importlib.import_module(package)
    found = {name: getattr(module, name) for name in module.__all__}
    if package == "gpuloader.sources":  # What `read` returns has no public name, but has public members.
        found |= {f"source.{name}": each for name, each in public_members(module._source.Source)}
    for name, cls in [(name, value) for name, value in found.items() if inspect.isclass(value)]:
        found |= {f"{name}.{member}": each for member, each in public_members(cls)}
    assert {name: missing for name, value in found.items() if (missing := undocumented(value))} == {}


def test_a_missing_entry_is_noticed():
    def scale(values, factor):
        """Return `values` times `factor`.

        Args:
            values: The numbers.
        """

    assert undocumented(scale) == ["factor"]
    assert undocumented(lambda: None) == ["docstring"]
