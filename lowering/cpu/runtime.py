"""Runs a generated kernel as an XLA custom call, split into tasks on XLA's thread pool.

A kernel is `void kernel(void **buffers, int64 *plan, int64 task, void *scratch)`. `buffers` holds
the operands and then the results. `plan` holds the sizes, so one kernel serves every shape.
`scratch` belongs to the thread that runs the task.
"""

import ctypes
import functools
import hashlib
import mmap
from collections.abc import Sequence
from ctypes import c_int64, c_void_p
from typing import Any

import jax
import numpy as np
from jax import Array

from jblas.lowering.cpu import ffi
from jblas.lowering.cpu.builder import CACHE_LINE, Function, Native, Variable, libc
from jblas.lowering.cpu.machine import Machine
from jblas.lowering.cpu.values import I8, I32, I64, POINTER, Value

KERNEL_PARAMETERS = (POINTER, POINTER, I64, POINTER)
_MAX_BUFFERS = 16
_HUGE_PAGE_THRESHOLD = 4 << 20


class _Schedule(ctypes.Structure):
    """The start of the custom call's one attribute. The kernel's plan follows."""

    _fields_ = (
        ("tasks", c_int64),
        ("workers", c_int64),
        ("scratch_bytes", c_int64),
        ("result_bytes", c_int64),
    )


class _Job(ctypes.Structure):
    """What the threads of one call share. A helper may start after the call has returned."""

    _fields_ = (
        ("next_task", c_int64),
        ("next_worker", c_int64),
        ("finished", c_int64),
        ("references", c_int64),
        ("tasks", c_int64),
        ("kernel", c_void_p),
        ("schedule", c_void_p),
        ("scratch", c_void_p),
        ("buffers", c_void_p * _MAX_BUFFERS),
    )


class _Struct:
    """Reads and writes the fields of a ctypes structure from generated code."""

    def __init__(self, f: Function, layout: Any, pointer: Value | None = None) -> None:
        self._f, self._layout, self._types = f, layout, dict(layout._fields_)
        self.pointer = f.stack(I8, ctypes.sizeof(layout)) if pointer is None else pointer

    def at(self, name: str) -> Value:
        return self.pointer + getattr(self._layout, name).offset

    def _type(self, name: str) -> Any:
        kind = self._types[name]
        return POINTER if kind is c_void_p else {4: I32, 8: I64}[ctypes.sizeof(kind)]

    def __getitem__(self, name: str) -> Value:
        return self._f.load(self.at(name), self._type(name))

    def inner(self, name: str) -> "_Struct":
        return _Struct(self._f, self._types[name], self.at(name))

    def follow(self, name: str, layout: Any) -> "_Struct":
        return _Struct(self._f, layout, self[name])

    def set(self, **fields: Any) -> "_Struct":
        for name, value in fields.items():
            self._f.store(self.at(name), self._f.constant(value, self._type(name)))
        return self

    def start(self, **fields: Any) -> Value:
        """Fills an FFI structure, header included."""
        size = ctypes.sizeof(self._layout)
        return self.set(struct_size=size, extension_start=self._f.address(0), **fields).pointer


def _is_null(f: Function, pointer: Value) -> Value:
    return pointer.equals(f.address(0))


def _take_tasks(f: Function, job: _Struct) -> None:
    task = Variable(f, f.atomic_add(job.at("next_task"), 1))
    # Only an unfinished task keeps the call's buffers and attribute alive.
    with f.when(task.value < job["tasks"]):
        schedule = job.follow("schedule", _Schedule)
        plan = schedule.pointer + ctypes.sizeof(_Schedule)
        scratch = (
            job["scratch"] + f.atomic_add(job.at("next_worker"), 1) * schedule["scratch_bytes"]
        )
        with f.while_(lambda: task.value < job["tasks"]):
            f.call(job["kernel"], job.at("buffers"), plan, task.value, scratch)
            f.atomic_add(job.at("finished"), 1)
            task.value = f.atomic_add(job.at("next_task"), 1)


def _release(f: Function, job: _Struct) -> None:
    with f.when(f.atomic_add(job.at("references"), -1).equals(1)):
        f.call(libc("free"), job.pointer)


def _helper(machine: Machine) -> Native:
    f = Function(machine, "helper", [POINTER])
    job = _Struct(f, _Job, f.arguments[0])
    _take_tasks(f, job)
    _release(f, job)
    return f.compile()


def _answer_metadata(f: Function, frame: _Struct) -> None:
    """XLA calls each handler once with this extension, to ask for its version."""
    extension = frame.follow("extension_start", ffi.Metadata_Extension)
    with (
        f.when(~_is_null(f, extension.pointer)),
        f.when(extension.inner("extension_base")["type"].equals(ffi.METADATA_EXTENSION)),
    ):
        metadata = extension.follow("metadata", ffi.Metadata).set(traits=0)
        major, minor = ffi.version()
        metadata.inner("api_version").start(major_version=major, minor_version=minor)
        f.return_(f.address(0))


def _start_helpers(f: Function, frame: _Struct, job: _Struct, workers: Value) -> None:
    api = frame.follow("api", ffi.Api)

    def succeeds(function: str, layout: Any, **fields: Any) -> Value:
        request = _Struct(f, layout).start(ctx=frame["ctx"], **fields)
        error = f.call(api[function], request, returns=POINTER)
        with f.when(~_is_null(f, error)):
            destroy = _Struct(f, ffi.Error_Destroy_Args).start(error=error)
            f.call(api["XLA_FFI_Error_Destroy"], destroy)
        return _is_null(f, error)

    threads = f.stack(I64)
    has_pool = succeeds(
        "XLA_FFI_ThreadPool_NumThreads", ffi.ThreadPool_NumThreads_Args, num_threads=threads
    )
    with f.when(has_pool), f.range(1, workers.min(f.load(threads, I64))):
        f.atomic_add(job.at("references"), 1)
        fields = {"task": f.address(_helper(f.machine)), "data": job.pointer}
        with f.when(
            ~succeeds("XLA_FFI_ThreadPool_Schedule", ffi.ThreadPool_Schedule_Args, **fields)
        ):
            f.atomic_add(job.at("references"), -1)


def advise_huge_pages(f: Function, start: Value, size: Value) -> None:
    """Faults on a fresh result can cost a fifth of a large product. NumPy gives the same advice."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with f.when(size >= _HUGE_PAGE_THRESHOLD):
            skipped = -start.as_integer() % mmap.PAGESIZE
            whole_pages = (size - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
            f.call(libc("madvise"), start + skipped, whole_pages, mmap.MADV_HUGEPAGE)


@functools.cache
def _handler(machine: Machine) -> Native:
    f = Function(machine, "handler", [POINTER, POINTER], POINTER)
    frame, kernel = _Struct(f, ffi.CallFrame, f.arguments[0]), f.arguments[1]
    _answer_metadata(f, frame)

    def item(items: Value, index: Any, layout: Any) -> Value:
        return _Struct(f, layout, f.load(items + 8 * index, POINTER))["data"]

    arguments, results = frame.inner("args"), frame.inner("rets")
    # The last result is the scratch.
    last = results["size"] - 1
    schedule = _Struct(f, _Schedule, item(frame.inner("attrs")["attrs"], 0, ffi.Array))
    # One thread needs no heap, and is also the way on if there is none.
    shared = Variable(f, f.address(0))
    with f.when(schedule["workers"] > 1):
        shared.value = f.call(libc("malloc", POINTER), ctypes.sizeof(_Job))
    is_shared = ~_is_null(f, shared.value)
    job = _Struct(f, _Job, is_shared.select(shared.value, _Struct(f, _Job).pointer))
    job.set(next_task=0, next_worker=0, finished=0, references=1, tasks=schedule["tasks"])
    job.set(kernel=kernel, schedule=schedule.pointer)
    job.set(scratch=item(results["rets"], last, ffi.Buffer))
    with f.range(0, arguments["size"]) as i:
        f.store(job.at("buffers") + 8 * i, item(arguments["args"], i, ffi.Buffer))
    with f.range(0, last) as i:
        f.store(
            job.at("buffers") + 8 * (arguments["size"] + i), item(results["rets"], i, ffi.Buffer)
        )
    advise_huge_pages(f, item(results["rets"], 0, ffi.Buffer), schedule["result_bytes"])
    advise_huge_pages(f, job["scratch"], schedule["workers"] * schedule["scratch_bytes"])

    with f.when(is_shared):
        _start_helpers(f, frame, job, schedule["workers"])
    _take_tasks(f, job)
    with f.when(is_shared):
        # Every task has been started by now, so a busy pool cannot make this wait for ever.
        with f.while_(lambda: f.atomic_load(job.at("finished")) < job["tasks"]):
            f.call(libc("sched_yield"))
        _release(f, job)
    return f.compile(f.address(0))


@functools.cache
def register(machine: Machine, kernel: Native, name: str, variant: str) -> str:
    """Makes a kernel an FFI target, and returns the target's name.

    `variant` must tell the kernel from all others. The name depends on nothing else, so that JAX's
    persistent compilation cache stays valid.
    """
    f = Function(machine, "entry", [POINTER], POINTER)
    entry = f.compile(f.call(_handler(machine), f.arguments[0], f.address(kernel)))
    target = f"jblas_{name}_{hashlib.sha256(variant.encode()).hexdigest()[:16]}"
    capsule = jax.ffi.pycapsule(ctypes.CFUNCTYPE(None)(entry.address))
    jax.ffi.register_ffi_target(target, capsule, platform="cpu")
    return target


def launch(
    target: str,
    operands: Sequence[Array],
    result: Any,
    plan: Sequence[int],
    *,
    tasks: int,
    workers: int,
    scratch_bytes: int,
    in_place: bool = False,
) -> Any:
    """Runs `tasks` tasks of a registered kernel on at most `workers` threads.

    `result` is a `jax.ShapeDtypeStruct`, or a list of them with the largest first. With
    `in_place`, the first starts as the first operand.
    """
    results, tree = jax.tree.flatten(result)
    assert len(operands) + len(results) <= _MAX_BUFFERS and scratch_bytes % CACHE_LINE == 0
    workers = min(workers, tasks)
    scratch = jax.ShapeDtypeStruct((workers * scratch_bytes,), np.uint8)
    result_bytes = results[0].size * results[0].dtype.itemsize
    attribute = np.array([tasks, workers, scratch_bytes, result_bytes, *plan], np.int64)
    call = jax.ffi.ffi_call(
        target, [*results, scratch], input_output_aliases={0: 0} if in_place else {}
    )
    return jax.tree.unflatten(tree, call(*operands, plan=attribute)[:-1])
