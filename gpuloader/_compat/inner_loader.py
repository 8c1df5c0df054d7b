"""The private parts of torch's loader and iterator that gpuloader's must keep working.

Tested by tests/loader/test_drop_in.py and tests/cuda/test_processes.py.
"""

import atexit
import os
import time
import weakref
from typing import Any

from torch.utils.data import DataLoader

from gpuloader._order.replay import Replay
from gpuloader._pipeline.iterator import BatchIterator

_SECONDS_TO_RECEIVE = 0.5
"""A pinning thread that runs for longer is idle: it looks at the request to stop only every few seconds."""

_owners: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()


class InnerLoader(DataLoader[Any]):
    """The loader of torch's that fetches a stream's samples for gpuloader's loader."""

    def check_worker_number_rationality(self) -> None:
        """Do nothing, since the user's loader has already given torch's advice on the number of workers."""

    def iterator_for(self, outer: DataLoader[Any]) -> Any:
        """Return torch's iterator. The length that was reported and any persistent workers are kept on `outer`."""
        self._IterableDataset_len_called, self._iterator = outer._IterableDataset_len_called, outer._iterator
        iterator = iter(self)
        outer._iterator = self._iterator
        # A pinning thread that is receiving a batch as the interpreter ends its worker prints a traceback.
        if hasattr(iterator, "_pin_memory_thread_done_event"):
            _owners[iterator] = os.getpid()
            atexit.unregister(_stop_pinning)  # Registered anew, to run before the handlers that came with the workers.
            atexit.register(_stop_pinning)
        return iterator


class WorkerIterator(BatchIterator):
    """A stream's iterator. It forwards the private attributes of torch's, by which people stop and inspect workers."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_started" not in vars(self):
            raise AttributeError(name)
        started = self._started
        fetched: Any = started.batches if isinstance(started, Replay) else started
        return getattr(fetched.torch_iterator, name)


class ResidentIterator(BatchIterator):
    """The iterator over resident data. It has no workers to stop, whatever the loader was asked for."""

    _workers = ()

    def _shutdown_workers(self) -> None:
        pass


def _stop_pinning() -> None:
    """Stop the pinning threads. torch's own shutdown starts a thread, which Python 3.12 forbids at exit."""
    pinning = [iterator for iterator, owner in list(_owners.items()) if owner == os.getpid()]
    for iterator in pinning:
        iterator._pin_memory_thread_done_event.set()
    deadline = time.monotonic() + _SECONDS_TO_RECEIVE
    for iterator in pinning:
        iterator._pin_memory_thread.join(max(0, deadline - time.monotonic()))
