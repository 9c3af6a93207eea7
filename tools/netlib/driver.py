"""Turns the Fortran calls of Netlib's test programs into calls of a `Handle`."""

import ctypes
import functools
import os
import traceback

import numpy as np

import jblas
from jblas.handle.parameters import kind_of
from jblas.handle.table import ROUTINES
from jblas.handle.types import type_of

# Fortran does not say how long an array is. The handle touches only what the routine may.
_LENGTH = 1 << 16
program, handle = ctypes.CDLL(None), jblas.Handle()


@functools.cache
def array_at(address, dtype):
    return np.frombuffer((ctypes.c_char * (_LENGTH * dtype.itemsize)).from_address(address), dtype)


def decoded(routine, name, address):
    if kind_of(name) == "flag":
        return ctypes.string_at(address, 1).decode()
    if kind_of(name) == "integer":
        return ctypes.c_int.from_address(address).value
    return array_at(address, type_of(routine.rows[0], name))


def mixed_dot(name, addresses, result):
    """cuBLAS has neither sdsdot nor dsdot."""
    addresses = addresses[:6]
    start = array_at(addresses.pop(1), np.dtype("f4"))[0] if name == "sdsdot" else 0
    routine = ROUTINES["sdot"].returning()
    n, x, incx, y, incy = map(functools.partial(decoded, routine), routine.parameters, addresses)
    x, y = (v[: max(0, n * abs(inc))].astype("f8") for v, inc in ((x, incx), (y, incy)))
    total = float(handle.ddot(n, x, incx, y, incy)) + float(start)
    array_at(result, np.dtype("f4" if name == "sdsdot" else "f8"))[0] = total


def call(name, addresses, result):
    if name in ("sdsdot", "dsdot"):
        return mixed_dot(name, addresses, result)
    routine = ROUTINES[name]
    # Netlib's trmm overwrites B, and cuBLAS's does if C is B.
    names = routine.parameters[: -2 if name.endswith("trmm") else None]
    names = [x for x in names if x != "result"]
    named = {x: decoded(routine, x, addresses[i]) for i, x in enumerate(names)}
    named |= {"C": named["B"], "ldc": named["ldb"]} if name.endswith("trmm") else {}
    try:
        found = getattr(handle, name)(*(named[x] for x in routine.returning().parameters))
    except jblas.BlasError as error:
        assert error.status is jblas.Status.INVALID_VALUE
        position = ctypes.c_int(names.index(error.argument) + 1)
        program.xerbla_(f"{name.upper():6}".encode(), ctypes.byref(position), ctypes.c_size_t(6))
        return None
    if isinstance(found, tuple):
        for target, value in zip(routine.operation.writes, found, strict=True):
            named[target][: value.size] = value
    elif found is not None:
        array_at(result, found.dtype)[0] = found
    return None


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p)
def callback(name, addresses, result):
    try:
        call(name.decode(), addresses, result)
    except BaseException:
        # ctypes would print the exception and carry on.
        traceback.print_exc()
        os._exit(4)


program.set_callback(callback)
