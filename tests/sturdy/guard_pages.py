"""Runs native code on buffers that touch a page which nothing may read or write.

A stray access ends the process, so these functions are for a child.
"""

import ctypes
import dataclasses
import functools
import mmap

import jax
import numpy as np
from sturdy import random_handle_calls
from sturdy.differential import able_kernels

import jblas
from jblas.check.kernels import only
from jblas.check.routine_problem import RoutineProblem
from jblas.handle.planner import planner_of
from jblas.lowering.cpu import machine, runtime

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_Kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
_HOST = machine.host()
ENDS = ("first", "last")


def guarded(x, end, writable=True):
    """Returns a copy of an array whose first or last byte lies next to a forbidden page."""
    x, page = np.asarray(x), mmap.PAGESIZE
    size = -(-x.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    start = page if end == "first" else page + size - x.nbytes
    copy = np.ndarray(x.shape, x.dtype, memory, start)
    copy[...] = x
    assert not _mprotect(memory.ctypes.data, len(memory), 0)
    assert not _mprotect(
        memory.ctypes.data + page, size, mmap.PROT_READ | mmap.PROT_WRITE * writable
    )
    return copy


def _rubbish(shape, dtype):
    """NaN in every floating type, so that a result shows what was never written."""
    return np.full(int(np.prod(shape)) * np.dtype(dtype).itemsize, 255, np.uint8).view(dtype)


@functools.cache
def _guard_all_kernels():
    """From now on each task of each kernel runs twice, with all its buffers at either guard.

    XLA's allocations have slack, so the kernels are called from here, with the same arguments.
    """
    kernels, register = {}, runtime.register

    def recording(host, kernel, *names):
        target = register(host, kernel, *names)
        kernels[target] = _Kernel(kernel.address)
        return target

    def launch(target, operands, result, plan, *, tasks, workers, scratch_bytes, in_place=False):
        likes, tree = jax.tree.flatten(result)

        def run_at(end, operands):
            results = [guarded(_rubbish(x.shape, x.dtype).reshape(x.shape), end) for x in likes]
            buffers = [guarded(x, end, writable=False) for x in operands] + results
            if in_place:
                buffers[0] = results[0]
                buffers[0][...] = operands[0]
            tables = [x.ctypes.data for x in buffers], plan
            addresses, sizes = (guarded(np.array(x, np.int64), end, False) for x in tables)
            scratch = guarded(_rubbish(scratch_bytes, np.uint8), end)
            for task in range(tasks):
                kernels[target](addresses.ctypes.data, sizes.ctypes.data, task, scratch.ctypes.data)
            return results

        def run(*operands):
            return [np.array(x) for x in [run_at(end, operands) for end in ENDS][-1]]

        return jax.tree.unflatten(tree, jax.pure_callback(run, likes, *operands))

    runtime.register, runtime.launch = recording, launch


def run_kernels(case, without=()):
    """Runs a case on each kernel that takes it, on a processor without some features.

    Returns the error of each family's kernel.
    """
    _guard_all_kernels()
    features = tuple(f for f in _HOST.features if not any(word in f for word in without))
    machine.host = lambda: dataclasses.replace(_HOST, features=features)
    # A callback runs on another thread, which a `with` block would not reach.
    jax.config.update("jax_enable_x64", case.needs_x64)
    inputs, errors = case.inputs(), {}
    for family, name in dict.fromkeys(able_kernels(case, inputs)):
        with only(name):
            result = jax.jit(lambda x: case.compute(x))(inputs)
        given = [inputs] if isinstance(case, RoutineProblem) else []
        errors[family, name] = case.error(result, *given)
    return errors


def run_library(name):
    """Calls a routine of the handle with each operand's lowest or highest element at a guard.

    Returns how many of the calls went straight to OpenBLAS.
    """
    count = 0
    for seed in range(8):
        call = random_handle_calls.Draw(name, seed, seed, (9, 70)[seed % 2])
        routine = call.routine.returning()
        plan = planner_of(routine)("full", call.arguments(routine.parameters, call.offsets))
        if not plan.library:
            break
        for end in ENDS:
            pointers, whole = {}, {name: x.copy() for name, x in call.memory.items()}
            for x in (x for x in plan.operands if x.name in call.memory):
                offsets = call.offsets[x.name] if x.count else call.offsets[x.name][:1]
                span = slice(min(offsets) + x.low, max(offsets) + x.high)
                part = guarded(whole[x.name][span], end, x.writes)
                entries = [part[offset - span.start :] for offset in offsets]
                pointers[x.name] = entries if x.count else entries[0], part, span
            given = call.values | call.scalars | {name: x[0] for name, x in pointers.items()}
            result = getattr(jblas.Handle(), routine.name)(*map(given.get, routine.parameters))
            for operand, (_, part, span) in pointers.items():
                whole[operand][span] = part
            call.check(whole, result)
            count += 1
    return count
