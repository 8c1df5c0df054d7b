"""Has every Python process under `scripts/mock-cuda` adapt torch and CuPy to the mock, as they are imported."""

import importlib
import sys
from importlib.machinery import ExtensionFileLoader, SourceFileLoader

ADAPTERS = {
    "torch": ("mockcuda.torch_adapter", "adapt"),
    "cupy": ("mockcuda.cupy_adapter", "adapt"),
    "cupy_backends.cuda.api.runtime": ("mockcuda.cupy_adapter", "adapt_runtime"),
}


def hook(loader):
    execute = loader.exec_module

    def exec_module(self, module):
        execute(self, module)
        if module.__name__ in ADAPTERS:
            where, name = ADAPTERS.pop(module.__name__)
            getattr(importlib.import_module(where), name)(sys.modules[module.__name__])

    loader.exec_module = exec_module


hook(SourceFileLoader)
hook(ExtensionFileLoader)
