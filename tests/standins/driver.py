"""Real CuPy, with its real compiler and argument packing, over a stand-in for the CUDA driver.

CuPy's compiled modules call each other through tables of C function pointers, which they read as they are
imported. We swap entries in those tables just before. That is private to CuPy, so the tests pin its version.
"""

import ctypes
import os
import sys
from importlib.machinery import ExtensionFileLoader
from unittest import mock

_POINTER, _INT, _OBJECT = ctypes.c_ssize_t, ctypes.c_int, ctypes.py_object


def import_cupy(current_device, on_launch):
    """`on_launch` gets the device that the function was loaded on, the grid, the block, the stream and the argument."""
    assert "cupy" not in sys.modules
    os.environ["CUPY_CACHE_IN_MEMORY"] = "1"
    loaded = [None]

    def load(image, _):
        loaded.append((image, current_device()))
        return len(loaded) - 1

    def find(module, name, _):
        assert f".text.{name}\0".encode() in loaded[module][0], f"the module has no kernel {name}"
        return module

    def launch(function, *rest):
        (*shape, shared_bytes, stream, parameters, _, _) = rest
        assert shared_bytes == 0
        argument = ctypes.cast(parameters, ctypes.POINTER(ctypes.c_void_p))[0]
        on_launch(loaded[function][1], tuple(shape[:3]), tuple(shape[3:]), stream, argument)

    replacements = {
        "cupy_backends.cuda.api.runtime": {
            "getDevice": (lambda _: current_device(), _INT, _INT),
            "getDeviceCount": (lambda _: 2, _INT, _INT),
            "_ensure_context": (lambda: None, _OBJECT),
        },
        "cupy_backends.cuda.api.driver": {
            "moduleLoadData": (load, _POINTER, _OBJECT, _INT),
            "moduleGetFunction": (find, _POINTER, _POINTER, _OBJECT, _INT),
            "moduleUnload": (lambda module, _: None, _OBJECT, _POINTER, _INT),
            "launchKernel": (launch, _OBJECT, _POINTER, *[ctypes.c_uint] * 7, _POINTER, _POINTER, _POINTER, _INT),
        },
    }
    execute = ExtensionFileLoader.exec_module

    def execute_and_replace(loader, module):
        execute(loader, module)
        for name, (function, *signature) in replacements.pop(module.__name__, {}).items():
            _replace(module.__pyx_capi__[name], ctypes.PYFUNCTYPE(*signature)(function))

    with mock.patch.object(ExtensionFileLoader, "exec_module", execute_and_replace):
        import cupy
    assert not replacements
    cupy.cuda.runtime.getDevice, cupy.cuda.runtime.getDeviceCount = current_device, lambda: 2
    cupy.cuda.compiler._get_arch = lambda: "90"
    return cupy


def _replace(capsule, callback):
    ctypes.pythonapi.Py_IncRef(_OBJECT(callback))  # CuPy may call it while the interpreter shuts down.
    ctypes.pythonapi.PyCapsule_SetPointer(_OBJECT(capsule), ctypes.cast(callback, ctypes.c_void_p))
