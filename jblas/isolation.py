"""Runs jobs in child processes, so that a kernel that crashes or hangs costs only its own job."""

import dataclasses
import multiprocessing
import os
import queue
import signal
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any, Self

import jax

# Importing JAX and starting a device does not count against a job.
_START_SECONDS = 120


@dataclasses.dataclass(frozen=True)
class Failure:
    """What stands for the result of a job that raised, crashed or hung."""

    reason: str
    hung: bool = False

    @staticmethod
    def of(error: Exception) -> "Failure":
        return Failure(f"{type(error).__name__}: {' '.join(str(error).split())[:400]}")


class Worker:
    """One child process, which is replaced after any failure: a device error can outlast a job."""

    def __init__(self) -> None:
        self._child: tuple[Any, Connection] | None = None
        self._retired = False

    def run(self, job: Callable[[], Any], seconds: float) -> Any:
        """Returns `job()`, or a `Failure`. The job and its result must be picklable."""
        if self._retired:
            raise CancelledError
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

    def retire(self) -> None:
        """Ends the child, and the jobs that another thread still has for this worker."""
        self._retired = True
        self.close()

    def close(self) -> None:
        if self._child:
            process, pipe = self._child
            self._child = None
            process.kill()
            process.join(5)
            pipe.close()


class Pool:
    """Several workers, which start when they get a job and end with the `with` block."""

    def __init__(self, size: int) -> None:
        self._workers = [Worker() for _ in range(size)]
        self._threads = ThreadPoolExecutor(size)
        # The last one back is the first out, so a few jobs start few processes.
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def map(self, fn: Callable[[Worker, Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        """Yields `fn(worker, item)` for each item in order, using all workers at once."""

        def with_worker(item: Any) -> Any:
            worker = self._idle.get()
            try:
                return fn(worker, item)
            finally:
                self._idle.put(worker)

        return self._threads.map(with_worker, items)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.retire()


def map_on_workers(
    fn: Callable[[Worker, Any], Any], items: Iterable[Any], workers: int
) -> Iterator[Any]:
    with Pool(workers) as pool:
        yield from pool.map(fn, items)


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
            result = Failure.of(error)
        pipe.send(result)


def _start_device() -> None:
    # For the benchmark's sharded rows. They share the CPU's one pool of threads.
    jax.config.update("jax_num_cpu_devices", 2)
    jax.devices()
