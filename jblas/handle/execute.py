"""Runs a bound call as a JAX program: read the windows, compute, write them back.

NumPy cuts the windows of host memory, so only their shapes are compiled in. Those of device memory
are cut inside the program, at offsets that are run-time data, and the memory is donated.
"""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jblas.handle.binding import Bound, Place
from jblas.handle.contexts import UNCHANGED, apply_whole, computing_on, is_64_bit, keeping_64_bits
from jblas.handle.errors import BlasError, Status, unsupported
from jblas.handle.memory import Memory, on_device
from jblas.handle.plan import Operand, Program
from jblas.handle.stream import Stream
from jblas.handle.window import Window
from jblas.primitives.settings import NO_LIMITS, Limits, within


class _Run(NamedTuple):
    """Neighbouring pointers of one operand that are all on the host, or all in one memory.

    Attributes:
      memory: its index among the device memories, or None for the host.
      entries: which entries of a pointer array these are.
    """

    name: str
    window: Window
    reads: bool
    writes: bool
    memory: int | None
    entries: tuple[int, int] | None


def execute(call: Bound, stream: Stream | None, limits: Limits) -> dict[str, Array]:
    """Returns the results that the plan does not write. `stream` is None under a trace."""
    found = [x for places in call.places.values() for x, _ in places if x.address is None]
    placement = computing_on(stream.device) if stream else UNCHANGED
    try:
        with UNCHANGED if limits is NO_LIMITS else within(limits), placement:
            if found:
                return _with_device_memory(call, list(dict.fromkeys(found)), stream)
            return _with_host_memory(call, stream)
    except jax.errors.JaxRuntimeError as error:
        is_full = "RESOURCE_EXHAUSTED" in str(error)
        status = Status.ALLOC_FAILED if is_full else Status.EXECUTION_FAILED
        raise BlasError(status, None, str(error)) from error
    except (NotImplementedError, ValueError) as error:
        raise unsupported(None, str(error)) from error


def _with_host_memory(call: Bound, stream: Stream | None) -> dict[str, Array]:
    plan, places, values = call.plan, call.places, {}
    for operand in plan.operands:
        if operand.reads and operand.name in places:
            values[operand.name] = _read_host(operand, places[operand.name], stream)
        elif operand.reads:
            values[operand.name] = _value(operand, call.numbers.get(operand.name), stream)
    results = apply_whole(plan.compiled, values, is_wide=plan.has_64_bits)
    for operand in plan.outputs:
        _write_host(operand, places[operand.name], np.asarray(results[operand.name]))
    # XLA may be reading the user's memory in place.
    for name in plan.returned if stream else ():
        results[name].block_until_ready()
    return results


def _with_device_memory(
    call: Bound, memories: list[Memory], stream: Stream | None
) -> dict[str, Array]:
    plan, given, runs, sources, on_host = call.plan, {}, [], [], []
    for operand in plan.operands:
        if operand.reads and operand.name not in call.places:
            given[operand.name] = _value(operand, call.numbers.get(operand.name), stream)
        for run, places in _runs(operand, call.places.get(operand.name, []), memories):
            runs.append(run)
            if run.memory is None:
                sources.append(_read_host(operand, places, stream) if run.reads else None)
                on_host.append((operand, run, places))
            else:
                offsets = [offset for _, offset in places] if run.entries else places[0][1]
                sources.append(np.array(offsets, np.int64 if places[0][0].is_huge else np.int32))
    indices = {run.memory for run in runs if run.writes}
    arrays: list[dict[int, Array]] = [{}, {}]
    for index, memory in enumerate(memories):
        arrays[index in indices][index] = memory.data
    function = functools.partial(_donating if stream else _on_device, (plan.program, tuple(runs)))
    is_wide = plan.has_64_bits or any(memory.is_huge for memory in memories)
    results, updated = apply_whole(function, *arrays, sources, given, is_wide=is_wide)

    for index, data in updated.items():
        memories[index].data = data
    if stream:
        stream.record([memories[i] for i in updated], [results[name] for name in plan.returned])
        # A transfer may be reading the user's memory.
        jax.block_until_ready((results, updated) if on_host else ())
    for operand, run, places in on_host:
        if run.writes:
            values = np.asarray(results[run.name])
            _write_host(operand, places, values[slice(*run.entries)] if run.entries else values)
    return results


def _runs(
    operand: Operand, places: list[Place], memories: list[Memory]
) -> list[tuple[_Run, list[Place]]]:
    runs, start, indices = [], 0, {memory: index for index, memory in enumerate(memories)}
    for index, group in itertools.groupby(places, lambda place: indices.get(place[0])):
        members = list(group)
        entries = None if operand.count is None else (start, start := start + len(members))
        run = _Run(operand.name, operand.window, operand.reads, operand.writes, index, entries)
        runs.append((run, members))
    return runs


def _value(operand: Operand, number: Any, stream: Stream | None) -> Any:
    """A scalar, or zeros for an operand that is empty or not read."""
    if number is None:
        return np.zeros(operand.shape, operand.window.dtype)
    if not isinstance(number, Array):
        return number
    dtype = operand.window.dtype
    is_wide = is_64_bit(dtype) or is_64_bit(number.dtype)
    number = apply_whole(lambda x: x.astype(dtype), number, is_wide=is_wide)
    with keeping_64_bits(is_wide):
        return on_device(number, stream.device) if stream else number


def _read_host(operand: Operand, places: list[Place], stream: Stream | None) -> np.ndarray:
    views = [operand.window.view(memory.data, offset) for memory, offset in places]
    if operand.count is not None:
        return np.stack(views)
    # A trace keeps its constants for later.
    return np.asarray(views[0], order="C") if stream else views[0].copy()


def _write_host(operand: Operand, places: list[Place], values: np.ndarray) -> None:
    for index, (memory, offset) in enumerate(places):
        operand.window.view(memory.data, offset)[...] = values[index] if operand.count else values


def _jblas_handle(
    route: tuple[Program, tuple[_Run, ...]],
    read: dict[int, Array],
    written: dict[int, Array],
    sources: list[Any],
    given: dict[str, Array],
) -> tuple[dict[str, Array], dict[int, Array]]:
    program, runs = route
    parts: dict[str, list[Array]] = {}
    for run, source in zip(runs, sources, strict=True):
        if run.reads and run.memory is not None:
            source = run.window.read((read | written)[run.memory], source)
        if run.reads:
            parts.setdefault(run.name, []).append(source)
    values = {name: x[0] if len(x) == 1 else jnp.concatenate(x) for name, x in parts.items()}
    results = program(given | values)

    written, on_host = dict(written), {run.name for run in runs if run.memory is None}
    stored = {run.name for run in runs if run.writes} - on_host
    for run, offsets in zip(runs, sources, strict=True):
        if run.writes and run.memory is not None:
            x, shape = results[run.name], (*offsets.shape, *run.window.shape)
            x = x[slice(*run.entries)] if run.entries else jnp.broadcast_to(x, shape)
            written[run.memory] = run.window.write(written[run.memory], offsets, x)
    return {name: x for name, x in results.items() if name not in stored}, written


_jit = functools.partial(jax.jit, _jblas_handle, static_argnums=0)
# Under `grad` a buffer may hold the user's own array, which must survive.
_on_device, _donating = _jit(), _jit(donate_argnums=2)
