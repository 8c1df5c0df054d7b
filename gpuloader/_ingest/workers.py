"""torch's workers, made to answer cheaply, and to end promptly when their answers are no longer wanted."""

import contextlib
import functools
import itertools
import multiprocessing
import os
import threading
import time
import traceback
from collections.abc import Generator, Iterable
from multiprocessing import connection, heap
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from gpuloader._storage.column import builds

_POLL_SECONDS = 1.0
_GRACE_SECONDS = 0.2
_TASKS_AHEAD = 2
_SLOT_BYTES = 8 << 20
"""Twice a chunk, since a task's size is a guess from the samples before it."""


class _Slots(Dataset[bytes | int]):
    """Answers cross in shared memory, since a pipe takes longer than decoding a wav does. Only huge ones take the pipe.

    Tasks take the slots in turn. torch sends a new task only as it hands an answer over, so with one slot more than
    there are tasks under way, an answer is safe until the next is asked for.
    """

    def __init__(self, dataset: Dataset[bytes], num_workers: int) -> None:
        self._dataset, self._count = dataset, _TASKS_AHEAD * num_workers + 1
        # `RawArray` without its zeroing, so unused pages cost nothing. It takes a file if /dev/shm is too small.
        self._memory = heap.BufferWrapper(self._count * _SLOT_BYTES)

    def __getitem__(self, numbered: tuple[int, Any]) -> bytes | int:
        """In a worker: the answer's size if it is in its slot, or else the answer."""
        number, task = numbered
        answer = self._dataset[task]
        if len(answer) > _SLOT_BYTES:
            return answer
        self._slot(number)[: len(answer)] = answer
        return len(answer)

    def answer(self, number: int, sent: bytes | int) -> bytes | memoryview:
        return self._slot(number)[:sent] if isinstance(sent, int) else sent

    def _slot(self, number: int) -> memoryview:
        return self._memory.create_memoryview()[number % self._count * _SLOT_BYTES :]


def answers(
    dataset: Dataset[bytes], tasks: Iterable[Any], num_workers: int
) -> Generator[bytes | memoryview, None, None]:
    """`dataset[task]` for each task, in order. Each is valid until the next is asked for.

    The workers are gone once this has ended or been closed.
    A worker that is interrupted or orphaned waits until its last answer has been sent, which is forever if that is
    larger than a pipe holds. So each has a thread that ends it.
    """
    listening, telling = multiprocessing.Pipe(duplex=False)
    with listening, telling:
        with torch.device("cpu"):  # A generator of its own, on the CPU whatever torch's default device is.
            generator = torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64).random_()))
        watch = functools.partial(_start_watching, listening)
        slots = _Slots(dataset, num_workers)
        loader = DataLoader(
            slots,
            None,
            None,
            enumerate(tasks),
            num_workers=num_workers,
            worker_init_fn=watch,
            generator=generator,
            prefetch_factor=_TASKS_AHEAD,
        )
        running = None
        try:
            with torch.device("cpu"):
                running = iter(loader)
            with contextlib.suppress(StopIteration):
                for number in itertools.count():  # Looping over the answers would hold each while it is worked on.
                    yield slots.answer(number, next(running))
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
