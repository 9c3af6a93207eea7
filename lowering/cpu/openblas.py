"""Calls BLAS routines in the library that SciPy uses.

OpenBLAS's threads would fight XLA's pool, and their number is a process-wide setting that SciPy
shares. So where SciPy bundles OpenBLAS, a private copy is loaded and set to one thread.
"""

import ctypes
import functools
import os
import pathlib

import numpy as np
import scipy

from jblas.lowering.cpu.builder import Function, Native
from jblas.lowering.cpu.values import I8, I32, POINTER, Value, type_for, vector
from jblas.lowering.scipy_routines import address_of
from jblas.primitives.dtypes import C64, C128, F32, F64, real_dtype

PREFIXES: dict[np.dtype, str] = {F32: "s", F64: "d", C64: "c", C128: "z"}


@functools.cache
def _private_copy() -> ctypes.CDLL | None:
    bundled = pathlib.Path(scipy.__file__).parent.with_name("scipy.libs")
    path = next(bundled.glob("libscipy_openblas-*.so"), None)
    if path is None or not hasattr(os, "memfd_create"):
        return None
    try:
        # The loader tells libraries apart by path and inode, so the descriptor stays open.
        descriptor = os.memfd_create("jblas-openblas")
        with open(descriptor, "wb", closefd=False) as copy:
            copy.write(path.read_bytes())
        library = ctypes.CDLL(f"/proc/self/fd/{descriptor}", os.RTLD_LOCAL)
    except OSError:
        # A container may have no /proc, or forbid running code from such a file.
        return None
    library.scipy_openblas_set_num_threads(1)
    return library


def is_single_threaded() -> bool:
    """Whether several tasks may call the routines at once. If not, they thread themselves."""
    return _private_copy() is not None


@functools.cache
def routine(name: str) -> Native:
    """Returns a Fortran BLAS routine such as "sgemm". All of its arguments are pointers."""
    if library := _private_copy():
        return Native(ctypes.cast(library[f"scipy_{name}_"], ctypes.c_void_p).value or 0)
    return Native(address_of(name) or 0)


def call(f: Function, name: str, dtype: np.dtype, *arguments: Value | str | float) -> None:
    """Generates a call with pointers, sizes, letters and real scalars, all passed by reference."""

    def by_reference(x: Value | str | float) -> Value:
        if isinstance(x, str):
            x = f.constant(ord(x), I8)
        elif not isinstance(x, Value):
            x = f.constant([x, 0], vector(type_for(real_dtype(dtype)), 2))
        elif x.type == POINTER:
            return x
        else:
            x = x.convert(I32)
        slot = f.stack(x.type)
        f.store(slot, x)
        return slot

    f.call(routine(PREFIXES[dtype] + name), *map(by_reference, arguments))
