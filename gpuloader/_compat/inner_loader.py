"""torch's loader, as ours runs it inside. Tested by tests/cuda/test_processes.py."""

import atexit
import os
import time
import weakref
from typing import Any

from torch.utils.data import DataLoader

_SECONDS_TO_RECEIVE = 0.5
"""A thread that outlasts this is idle: it looks at the request to stop only every few seconds."""

_owners: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()


class InnerLoader(DataLoader[Any]):
    def check_worker_number_rationality(self) -> None:
        """The user's loader has already given this advice."""

    def __iter__(self) -> Any:
        """A pinning thread that is receiving a batch as the interpreter ends its worker prints a traceback."""
        iterator = super().__iter__()
        if hasattr(iterator, "_pin_memory_thread_done_event"):
            _owners[iterator] = os.getpid()
            atexit.unregister(_stop_pinning)  # Registered anew, to run before the handlers that came with the workers.
            atexit.register(_stop_pinning)
        return iterator


def _stop_pinning() -> None:
    """torch has no public way, and its private shutdown starts a thread, which Python 3.12 forbids at exit."""
    pinning = [iterator for iterator, owner in list(_owners.items()) if owner == os.getpid()]
    for iterator in pinning:
        iterator._pin_memory_thread_done_event.set()
    deadline = time.monotonic() + _SECONDS_TO_RECEIVE
    for iterator in pinning:
        iterator._pin_memory_thread.join(max(0, deadline - time.monotonic()))
