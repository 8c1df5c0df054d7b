"""Reading in torch's workers, which are made to answer cheaply and to end as soon as they are not wanted."""

import contextlib
import functools
import itertools
import multiprocessing
import os
import pickle
import shutil
import sys
import threading
import time
import traceback
from collections.abc import Generator, Iterable
from multiprocessing import connection
from multiprocessing.shared_memory import SharedMemory
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from gpuloader._storage.column import builds

_POLL_SECONDS = 1.0
_GRACE_SECONDS = 0.2
_TASKS_AHEAD = 2
_SLOT_BYTES = 8 << 20
"""Twice a table, since a task's size is a guess from the samples before it."""


class _Slots(Dataset[bytes | int]):
    """Shared memory for the workers' answers, since a pipe, or a new tensor for each, costs more than reading a wav.

    Tasks take the slots in turn. torch sends a new task only as it hands an answer over, so with one slot more than
    there are tasks under way, an answer is safe until the next is asked for. One that is too large takes the pipe.
    """

    def __init__(self, dataset: Dataset[bytes], num_workers: int) -> None:
        self._dataset, self._count, self._size = dataset, _TASKS_AHEAD * num_workers + 1, _SLOT_BYTES
        self._num_workers, is_limited = num_workers, sys.platform == "linux" and os.path.isdir("/dev/shm")
        if is_limited:  # A container may have only 64 MB there, and to overrun it kills the process.
            self._size = min(self._size, shutil.disk_usage("/dev/shm").free * 3 // 4 // self._count)
        self._memory: Any = SharedMemory(create=True, size=self._count * self._size + 1)
        if is_limited:
            try:  # Pages are otherwise taken only as they are written, and other ranks count on the same free space.
                with open(f"/dev/shm/{self._memory.name}", "r+b") as file:
                    os.posix_fallocate(file.fileno(), 0, self._memory.size)
            except OSError:
                self._size = 0

    def __getitem__(self, numbered: tuple[int, Any]) -> bytes | int:
        """In a worker, do a task. Return the answer's size if it was put in its slot, or else the answer."""
        number, task = numbered
        answer = self._dataset[task]
        if len(answer) > self._size:
            return answer
        self._memory.buf[self._place(number, len(answer))] = answer
        return len(answer)

    def unpickled(self, number: int, sent: bytes | int) -> Any:
        """Return the answer to the task with that number, given what its worker sent."""
        if number == self._num_workers - 1:  # Every worker has answered, and so has opened the memory.
            self._unlink()
        with self._memory.buf[self._place(number, sent)] if isinstance(sent, int) else memoryview(sent) as answer:
            return pickle.loads(answer)

    def close(self) -> None:
        self._unlink()
        self._memory.close()

    def _unlink(self) -> None:
        """Remove the memory's name, so that the memory ends with its processes even if all of them are killed."""
        with contextlib.suppress(FileNotFoundError):
            self._memory.unlink()

    def _place(self, number: int, nbytes: int) -> slice:
        start = number % self._count * self._size
        return slice(start, start + nbytes)


def answers(dataset: Dataset[bytes], tasks: Iterable[Any], num_workers: int) -> Generator[Any, None, None]:
    """Yield `dataset[task]`, unpickled, for each task in order. The workers are gone once this ends or is closed.

    A worker that is interrupted or orphaned waits until its last answer has been sent, which is forever if that is
    larger than a pipe holds. So each has a thread that ends it.
    """
    listening, telling = multiprocessing.Pipe(duplex=False)
    with listening, telling, contextlib.closing(_Slots(dataset, num_workers)) as slots:
        running = None
        try:
            with torch.device("cpu"):  # Whatever torch's default device is.
                loader = DataLoader(
                    slots,
                    batch_size=None,
                    sampler=enumerate(tasks),
                    num_workers=num_workers,
                    worker_init_fn=functools.partial(_start_watching, listening),
                    generator=torch.Generator().set_state(torch.get_rng_state()),  # A copy, so that nothing is drawn.
                    prefetch_factor=_TASKS_AHEAD,
                )
                running = iter(loader)
            yield from map(slots.unpickled, itertools.count(), running)
        except BaseException as error:
            telling.send_bytes(b"")  # Nobody takes it out, so every worker sees it.
            # torch joins the workers when their iterator is dropped, which a traceback would put off.
            traceback.clear_frames(error.__traceback__)
            del running
            raise


def _start_watching(stop: Any, worker: int) -> None:
    builds.append(None)  # A spawned worker does not inherit its parent's.
    threading.Thread(target=_exit_when_unwanted, args=(stop, os.getppid()), daemon=True).start()


def _exit_when_unwanted(stop: Any, parent_id: int) -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    # The sentinel stays silent for as long as any process lives that the parent forked later.
    while not connection.wait([stop, parent.sentinel], _POLL_SECONDS) and os.getppid() == parent_id:
        pass
    time.sleep(_GRACE_SECONDS)  # torch's shutdown starts by taking a lock that this process may be holding.
    os._exit(0)
