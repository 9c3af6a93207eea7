"""llama.cpp's matrix product on the CPU, as an optional peer.

Set `GGML_LIB` to the folder that holds `libggml-base` and `libggml-cpu`, built for this processor.
"""

import ctypes
import functools
import os
import pathlib
import weakref
from collections.abc import Callable
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np

from jblas import mx

_F32, _Q8_0, _MXFP4 = 0, 8, 39
_METADATA_BYTES = 1 << 20
_REPACKING_BUFFERS = "_Z35ggml_backend_cpu_repack_buffer_typev"
_SILENCE = ctypes.CFUNCTYPE(None)(lambda: None)


class _InitParameters(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


def is_available() -> bool:
    return bool(os.environ.get("GGML_LIB"))


@functools.cache
def _library() -> ctypes.CDLL:
    """The CPU library, through which the base library's symbols are found too."""
    folder = pathlib.Path(os.environ["GGML_LIB"])
    ctypes.CDLL(str(folder / "libggml-base.so"))
    library = ctypes.CDLL(str(folder / "libggml-cpu.so"))
    library.ggml_log_set(_SILENCE, None)
    return library


def _call(name: str, *arguments: Any) -> c_void_p:
    function = getattr(_library(), name if name.startswith("_") else f"ggml_{name}")
    function.restype = c_void_p
    return c_void_p(function(*arguments))


def _blocks(w: mx.MXArray) -> tuple[int, np.ndarray]:
    """The ggml type with the same values, and its blocks: a scale and then the elements."""
    scales = np.asarray(w.scales)[..., None]
    codes = np.asarray(w.codes).reshape(*scales.shape[:-1], -1)
    if w.format == "mxfp4":
        return _MXFP4, np.concatenate([scales, codes[..., :16] | codes[..., 16:] << 4], -1)
    halves = np.float16(2.0 ** (scales.astype(int) - 127 - 6))
    return _Q8_0, np.concatenate([halves.view(np.uint8), codes], -1)


def product(x: np.ndarray, w: mx.MXArray, threads: int, repack: bool) -> Callable[[], np.ndarray]:
    """Returns a function that computes `x @ w.T`, for which ggml rounds float32 `x` to int8.

    With `repack`, the weight is interleaved beforehand, as llama.cpp does where it can.
    """
    (m, k), n, (kind, blocks) = x.shape, w.shape[0], _blocks(w)
    contexts = [_call("init", _InitParameters(_METADATA_BYTES, None, True)) for _ in range(2)]
    weight = _call("new_tensor_2d", contexts[0], c_int(kind), c_int64(k), c_int64(n))
    rows = _call("new_tensor_2d", contexts[1], c_int(_F32), c_int64(k), c_int64(m))
    result, graph = _call("mul_mat", contexts[1], weight, rows), _call("new_graph", contexts[1])
    _call("build_forward_expand", graph, result)
    plain = _call("backend_cpu_buffer_type")
    buffers = [
        _call("backend_alloc_ctx_tensors_from_buft", context, kind)
        for context, kind in zip(
            contexts, (_call(_REPACKING_BUFFERS) if repack else plain, plain), strict=True
        )
    ]
    for tensor, data in ((weight, blocks), (rows, np.ascontiguousarray(x, np.float32))):
        _call(
            "backend_tensor_set",
            tensor,
            c_void_p(data.ctypes.data),
            c_size_t(0),
            c_size_t(data.nbytes),
        )
    backend = _call("backend_cpu_init")
    _call("backend_cpu_set_n_threads", backend, c_int(threads))
    values = np.ctypeslib.as_array(
        ctypes.cast(_call("get_data", result), ctypes.POINTER(ctypes.c_float)), (m, n)
    )

    def compute() -> np.ndarray:
        _call("backend_graph_compute", backend, graph)
        return values

    # The result lies in ggml's memory, which is freed only after it.
    for name, things in (
        ("backend_free", [backend]),
        ("backend_buffer_free", buffers),
        ("free", contexts),
    ):
        for thing in things:
            weakref.finalize(values, _call, name, thing)
    return compute
