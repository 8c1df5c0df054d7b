"""Stopping torch's pinning threads before the interpreter ends their workers.

A thread that is receiving a batch as its worker is terminated prints a traceback.
"""

import atexit
import os
import weakref
from typing import Any

_owners: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()


def stop_at_exit(iterator: Any) -> None:
    _owners[iterator] = os.getpid()
    atexit.unregister(_stop)  # Registered anew, so that it runs before the handlers that came with the workers.
    atexit.register(_stop)


def _stop() -> None:
    for iterator, owner in list(_owners.items()):
        if owner == os.getpid() and hasattr(iterator, "_shutdown_workers"):  # torch has no public way.
            iterator._shutdown_workers()
