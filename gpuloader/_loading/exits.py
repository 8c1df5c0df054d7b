"""Stopping torch's pinning threads before the interpreter ends their workers.

A thread that is receiving a batch as its worker is terminated prints a traceback.
"""

import atexit
import os
import time
import weakref
from typing import Any

_SECONDS_TO_RECEIVE = 0.5
"""A thread that outlasts this is idle: it looks at the request to stop only every few seconds."""

_owners: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()


def stop_at_exit(iterator: Any) -> None:
    _owners[iterator] = os.getpid()
    atexit.unregister(_stop)  # Registered anew, so that it runs before the handlers that came with the workers.
    atexit.register(_stop)


def _stop() -> None:
    """torch has no public way, and its private shutdown starts a thread, which Python 3.12 forbids at exit."""
    ours = [iterator for iterator, owner in list(_owners.items()) if owner == os.getpid()]
    pinning = [iterator for iterator in ours if hasattr(iterator, "_pin_memory_thread_done_event")]
    for iterator in pinning:
        iterator._pin_memory_thread_done_event.set()
    deadline = time.monotonic() + _SECONDS_TO_RECEIVE
    for iterator in pinning:
        iterator._pin_memory_thread.join(max(0, deadline - time.monotonic()))
