"""The table of problems that every backend must get right. The sizes cross tile edges."""

import itertools

from jblas.check.problem import Problem
from jblas.primitives.mx.formats import FORMATS

_EVERYTHING = "alpha c beta bias"
_TRANSPOSES = ("NN", "NT", "TN", "TT")


def _dense() -> list[Problem]:
    problems = [
        Problem(200, 136, 330, dtype, dtype, trans)
        for dtype in ("float32", "bfloat16")
        for trans in _TRANSPOSES
    ]
    for dtype in ("float32", "bfloat16", "float16", "float64", "float8_e4m3fn"):
        problems.append(Problem(256, 256, 512, dtype, dtype, "NT", _EVERYTHING, "gelu"))
        problems.append(Problem(3, 261, 77, dtype, dtype, "NN", "bias", "relu"))
    return [
        *problems,
        Problem(1, 1, 1),
        Problem(19, 130, 1111, "bfloat16", "bfloat16", "NN", special="nonfinite"),
        Problem(130, 27, 1111, "bfloat16", "bfloat16", "NN", special="nonfinite"),
        Problem(1100, 1100, 2100, "bfloat16", "bfloat16"),
        Problem(1100, 600, 530, trans="TT", terms="bias"),
        Problem(20, 30, 40, out="complex64", terms="bias"),
        Problem(1, 300, 1100, trans="NT", terms="bias", activation="silu"),
        Problem(300, 2, 130, "bfloat16", "bfloat16", "TN", _EVERYTHING, "sigmoid", "float32"),
        Problem(130, 70, 200, "float32", "bfloat16", "NT"),
        Problem(130, 70, 200, "float8_e5m2", "float8_e4m3fn", "TN", out="bfloat16"),
        Problem(130, 70, 300, "int8", "int8", "NT", _EVERYTHING, "relu"),
        Problem(5, 70, 300, "int8", "int8", "NN"),
        Problem(70, 130, 90, "complex64", "complex64", "CN", _EVERYTHING),
        Problem(33, 20, 50, "complex128", "complex128", "TC", "alpha"),
        Problem(1, 300, 130, "complex64", "complex64", "NC", "alpha c"),
        Problem(11, 7, 9, "complex64", "complex64", "CT", batch_a=(300,), batch_b=(300,)),
        Problem(70, 130, 90, terms="alpha=0 c beta"),
        Problem(70, 130, 90, "bfloat16", "bfloat16", terms="alpha c beta=0"),
        Problem(70, 130, 90, special="nonfinite"),
        Problem(70, 130, 90, "bfloat16", "bfloat16", "NT", special="nonfinite"),
        Problem(40, 72, 50, batch_a=(3,), batch_b=(3,), terms="alpha* c beta* bias*"),
        Problem(40, 72, 50, "bfloat16", "bfloat16", "TT", "bias", batch_a=(2, 1), batch_b=(3,)),
        Problem(13, 7, 50, trans="TT", batch_a=(40,), batch_b=(40,), special="nonfinite"),
        Problem(8, 8, 8, "bfloat16", "bfloat16", batch_a=(300,), batch_b=(300,)),
        Problem(128, 100, 3, "float64", "float32", "TN", batch_a=(2, 1), batch_b=(2,)),
        Problem(37, 1, 21, "float16", "float16", terms="alpha* c", batch_a=(99,), batch_b=(99,)),
        Problem(7, 72, 50, batch_a=(2, 3), terms="c bias", activation="gelu"),
    ]


def _block_scaled() -> list[Problem]:
    problems = []
    # Each format in each of the four ways that blocks, storage and contraction can align.
    commonest = ("mxfp8_e4m3", "mxfp8_e5m2", "mxfp4")
    layouts = itertools.product(commonest, ("", "/free"), ("NT", "NN"))
    for index, (name, axis, trans) in enumerate(layouts):
        few, many = (1, 5, 16)[index % 3], ("float32", "bfloat16")[index // 2 % 2]
        other = "bfloat16" if many == "float32" else "float32"
        problems.append(Problem(few, 203, 333, other, name + axis, trans, "bias", "gelu"))
        problems.append(Problem(136, 200, 300, many, name + axis, trans, special="zeros"))
    # The others differ only in their decoding, so one problem serves each layout.
    others = [name for name in FORMATS if name not in commonest]
    layouts = itertools.product(others, ("", "/free"), ("NT", "NN"))
    for index, (name, axis, trans) in enumerate(layouts):
        rows, special = (1, 136, 16)[index % 3], ("", "zeros", "nonfinite")[index // 2 % 3]
        dense = ("float32", "bfloat16")[index // 3 % 2]
        problems.append(Problem(rows, 203, 333, dense, name + axis, trans, special=special))
    for name, trans in zip(commonest, ("NT", "NN", "NT"), strict=True):
        problems.append(Problem(16, 256, 1024, "bfloat16", name, trans, special="nonfinite"))
        problems.append(Problem(70, 40, 100, "float32", name + "/free", trans, special="nonfinite"))
    for special in ("tiny", "huge"):
        problems.append(Problem(9, 70, 200, "float32", "mxfp4", "NT", "bias", special=special))
        problems.append(Problem(40, 70, 200, "mxfp8_e5m2/free", "mxfp8_e4m3", special=special))
        problems.append(Problem(5, 70, 200, "mxint8", "nvfp4", "NT", special=special))
        problems.append(Problem(40, 70, 200, "nvfp4/free", "mxfp6_e3m2", special=special))
    return [
        *problems,
        Problem(1, 512, 1024, "bfloat16", "mxfp4", "NT"),
        Problem(16, 600, 4200, "bfloat16", "mxfp4", "NT"),
        Problem(9, 70, 100, "complex64", "mxfp4", "CT", "alpha"),
        Problem(1, 512, 1024, "bfloat16", "mxfp4", "NN"),
        Problem(256, 256, 512, "mxfp8_e4m3", "mxfp8_e4m3", "NT", _EVERYTHING, "gelu"),
        Problem(130, 140, 250, "mxfp4", "mxfp4", "NT", out="bfloat16"),
        Problem(130, 140, 250, "mxfp8_e5m2", "mxfp4/free", "TN", "alpha"),
        Problem(4, 140, 250, "mxfp8_e4m3", "mxfp4", "NT"),
        Problem(70, 50, 100, "nvfp4", "nvfp4/free", "TN", "alpha", batch_a=(2, 1), batch_b=(3,)),
        Problem(7, 50, 100, "nvfp4", "mxfp6_e2m3", "NT", batch_a=(3,)),
        Problem(1, 203, 2500, "mxint8", "mxfp4", "NT", "bias", "gelu", special="zeros"),
        Problem(101, 530, 333, "mxint8", "mxfp4", "TT", special="nonfinite"),
        Problem(203, 5, 333, "mxfp4", "mxint8", "NN", _EVERYTHING, out="bfloat16"),
        Problem(16, 70, 2100, "mxint8", "mxint8", "NT", batch_a=(2, 1), batch_b=(2,)),
        Problem(3, 70, 100, "mxint8", "mxfp4", "NT", special="tiny"),
        Problem(150, 3, 250, "mxfp4", "float32", "NN", _EVERYTHING, "silu"),
        Problem(150, 90, 31, "mxfp8_e4m3/free", "float16", "TT"),
        Problem(20, 70, 100, "float64", "mxfp4", "NT"),
        Problem(20, 70, 100, "bfloat16", "mxfp4", "NN", "bias*", batch_a=(2, 1), batch_b=(3,)),
        Problem(20, 70, 100, "float32", "mxfp8_e4m3", "NT", "alpha=0 c"),
    ]


CASES = (*_dense(), *_block_scaled())
