"""Runs jobs in child processes, so that a kernel that crashes or hangs costs only its own job."""

import dataclasses
import multiprocessing
import os
import queue
import signal
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

import jax

# Importing JAX and starting a device does not count against a job.
_START_SECONDS = 120


@dataclasses.dataclass(frozen=True)
class Failure:
    """What stands for the result of a job that raised, crashed or hung."""

    reason: str
    hung: bool = False


class Worker:
    """One child process, which is replaced after any failure: a device error can outlast a job."""

    def __init__(self) -> None:
        self._child: tuple[Any, Connection] | None = None

    def run(self, job: Callable[[], Any], seconds: float) -> Any:
        """Returns `job()`, or a `Failure`. The job and its result must be picklable."""
        if self._child is None:
            context = multiprocessing.get_context("spawn")
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs,), daemon=True)
            process.start()
            theirs.close()
            self._child = process, ours
            if isinstance(started := self._ask(_start_device, _START_SECONDS), Failure):
                return started
        return self._ask(job, seconds)

    def _ask(self, job: Callable[[], Any], seconds: float) -> Any:
        assert self._child
        process, pipe = self._child
        try:
            pipe.send(job)
            answered = pipe.poll(seconds)
            result = pipe.recv() if answered else Failure(f"hung for {seconds:g} s", hung=True)
        except (EOFError, OSError):
            process.join(5)
            code = process.exitcode or 0
            result = Failure(f"crashed: {signal.strsignal(-code) if code < 0 else f'exit {code}'}")
        if isinstance(result, Failure):
            self.close()
        return result

    def close(self) -> None:
        if self._child:
            process, pipe = self._child
            self._child = None
            process.kill()
            process.join(5)
            pipe.close()


def map_on_workers(
    fn: Callable[[Worker, Any], Any], items: Iterable[Any], workers: int
) -> Iterator[Any]:
    """Yields `fn(worker, item)` for each item in order, using several workers at once."""
    everyone = [Worker() for _ in range(workers)]
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    for worker in everyone:
        idle.put(worker)

    def with_worker(item: Any) -> Any:
        worker = idle.get()
        try:
            return fn(worker, item)
        finally:
            idle.put(worker)

    threads = ThreadPoolExecutor(workers)
    try:
        yield from threads.map(with_worker, items)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for worker in everyone:
            worker.close()


def _serve(pipe: Connection) -> None:
    # Several children share one GPU.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    while True:
        try:
            job = pipe.recv()
        except EOFError:
            return
        try:
            result = job()
        except Exception as error:
            result = Failure(f"{type(error).__name__}: {' '.join(str(error).split())[:400]}")
        pipe.send(result)


def _start_device() -> None:
    jax.devices()
