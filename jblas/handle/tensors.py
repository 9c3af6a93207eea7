"""Row-major tensors of other libraries, as the pointers and leading dimensions of BLAS."""

import ctypes
import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jblas.handle.contexts import keeping_64_bits
from jblas.handle.errors import invalid, unsupported
from jblas.primitives.dtypes import BF16, E4M3, E5M2

_CPU_DEVICES = (1, 3)  # kDLCPU and kDLCUDAHost
_KINDS = {0: "int", 1: "uint", 2: "float", 5: "complex"}
_OTHER_TYPES = {4: BF16, 10: E4M3, 12: E5M2}


class _DLTensor(ctypes.Structure):
    """From dlpack.h. NumPy's own importer has no bf16 or fp8."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Exported:
    """Shows NumPy the memory of a DLPack capsule, which frees it once no array needs it."""

    def __init__(self, name: str, capsule: Any) -> None:
        self._capsule = capsule
        tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
        if tensor.lanes != 1 or tensor.code not in (*_KINDS, *_OTHER_TYPES):
            raise unsupported(name, f"has DLPack type code {tensor.code}, which gemm cannot take")
        self.dtype = _OTHER_TYPES.get(tensor.code) or np.dtype(
            f"{_KINDS[tensor.code]}{tensor.bits}"
        )
        itemsize, axes = self.dtype.itemsize, range(tensor.ndim)
        self.__array_interface__ = {
            "version": 3,
            "typestr": f"|V{itemsize}",
            "data": ((tensor.data or 0) + tensor.byte_offset or ctypes.addressof(tensor), False),
            "shape": tuple(tensor.shape[i] for i in axes),
            "strides": tuple(tensor.strides[i] * itemsize for i in axes)
            if tensor.strides
            else None,
        }


def as_matrix(name: str, tensor: Any) -> np.ndarray | jax.Array:
    """Returns a matrix that shares the tensor's memory. One on the host is a NumPy array."""
    if not isinstance(tensor, np.ndarray | jax.Array):
        if not hasattr(tensor, "__dlpack__"):
            found = type(tensor).__name__
            raise invalid(name, f"must be a NumPy array or a DLPack tensor, got {found}")
        try:
            tensor = _imported(name, tensor)
        except (BufferError, RuntimeError) as error:
            raise invalid(name, f"cannot be shared through DLPack: {error}") from error
    if tensor.ndim != 2:
        raise invalid(name, f"must have two axes, got shape {tensor.shape}")
    return tensor


def _imported(name: str, tensor: Any) -> np.ndarray | jax.Array:
    # PyTorch exports such a view without its sign.
    if getattr(tensor, "is_neg", bool)():
        raise BufferError("it is a negated view; call resolve_neg() first")
    if tensor.__dlpack_device__()[0] not in _CPU_DEVICES:
        with keeping_64_bits(True):
            return jnp.from_dlpack(tensor)
    exported = _Exported(name, tensor.__dlpack__())
    return np.asarray(exported).view(exported.dtype)


def assign(tensor: Any, values: jax.Array) -> None:
    """JAX cannot write to memory that it has imported, so the tensor's own library does."""
    tensor[...] = sys.modules[type(tensor).__module__.partition(".")[0]].from_dlpack(values)


class Stored(NamedTuple):
    """A matrix as a pointer to its rows, or if `by_columns` to its columns, `ld` apart."""

    pointer: Any
    ld: int
    by_columns: bool = False


def in_place(matrix: np.ndarray | jax.Array) -> Stored | None:
    """Describes a matrix where it lies, or returns None if BLAS cannot."""
    if isinstance(matrix, jax.Array):
        return Stored(matrix, max(1, matrix.shape[1]))
    if not matrix.size:
        return Stored(None, max(1, matrix.shape[1]))
    if matrix.flags.c_contiguous and matrix.flags.aligned:
        return Stored(matrix, matrix.shape[1])
    for by_columns, x in enumerate((matrix, matrix.T)):
        (lines, length), itemsize = x.shape, x.itemsize
        ld, rest = divmod(x.strides[0], itemsize) if lines > 1 else (length, 0)
        if (
            (length == 1 or x.strides[1] == itemsize)
            and ld >= length
            and not rest
            and x.flags.aligned
        ):
            raw = x.view(f"V{itemsize}")
            span = np.lib.stride_tricks.as_strided(raw, ((lines - 1) * ld + length,), (itemsize,))
            return Stored(span.view(x.dtype), ld, bool(by_columns))
    return None
