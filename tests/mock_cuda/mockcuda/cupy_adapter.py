"""CuPy's driver calls reach the mock, but it links its own runtime. These replace the few runtime calls it needs."""

import ctypes
from types import SimpleNamespace

from mockcuda import library


def adapt_runtime(runtime):
    """CuPy's compiled modules call each other through tables of C pointers, which they read as they are imported."""
    for name in ("getDevice", "getDeviceCount", "_ensure_context"):
        function = ctypes.cast(getattr(library, f"mock_{name}"), ctypes.c_void_p)
        ctypes.pythonapi.PyCapsule_SetPointer(ctypes.py_object(runtime.__pyx_capi__[name]), function)


def adapt(cupy):
    runtime = cupy.cuda.runtime
    runtime.getDevice, runtime.getDeviceCount = library.mock_getDevice, library.mock_getDeviceCount
    runtime.pointerGetAttributes = _pointer_attributes
    cupy.cuda.compiler._get_arch = lambda: "90"


def _pointer_attributes(address):
    words = (ctypes.c_size_t * 16)()
    library.cudaPointerGetAttributes(words, ctypes.c_void_p(address))
    return SimpleNamespace(devicePointer=words[1], hostPointer=words[2])
