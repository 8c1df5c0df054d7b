"""torch's workers, made to end promptly when their answers are no longer wanted."""

import contextlib
import functools
import multiprocessing
import os
import threading
import time
import traceback
from collections.abc import Generator, Iterable
from multiprocessing import connection
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

_POLL_SECONDS = 1.0
_GRACE_SECONDS = 0.2


def answers(dataset: Dataset[bytes], tasks: Iterable[Any], num_workers: int) -> Generator[bytes, None, None]:
    """`dataset[task]` for each task, in order. The workers are gone once this has ended or been closed.

    A worker that is interrupted or orphaned waits until its last answer has been sent, which is forever if that is
    larger than a pipe holds. So each has a thread that ends it.
    """
    listening, telling = multiprocessing.Pipe(duplex=False)
    with listening, telling:
        with torch.device("cpu"):  # A generator of its own, on the CPU whatever torch's default device is.
            generator = torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64).random_()))
        watch = functools.partial(_start_watching, listening)
        loader = DataLoader(
            dataset, None, None, tasks, num_workers=num_workers, worker_init_fn=watch, generator=generator
        )
        running = None
        try:
            with torch.device("cpu"):
                running = iter(loader)
            with contextlib.suppress(StopIteration):
                while True:  # A `for` would hold each answer while the caller works on it.
                    yield next(running)
        except BaseException as error:
            telling.send_bytes(b"")  # Nobody takes it out, so every worker sees it.
            # torch joins the workers when their iterator is dropped, which a traceback would put off.
            traceback.clear_frames(error.__traceback__)
            del running
            raise


def _start_watching(stop: Any, worker: int) -> None:
    threading.Thread(target=_exit_when_unwanted, args=(stop, os.getppid()), daemon=True).start()


def _exit_when_unwanted(stop: Any, parent_id: int) -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    # The sentinel stays silent for as long as any process lives that the parent forked later.
    while not connection.wait([stop, parent.sentinel], _POLL_SECONDS) and os.getppid() == parent_id:
        pass
    time.sleep(_GRACE_SECONDS)  # torch's shutdown starts by taking a lock that this process may be holding.
    os._exit(0)
