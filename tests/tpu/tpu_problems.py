"""The chips, and the problems that both the interpreter and the lowering tests take."""

import itertools

from jblas.check.problem import Problem
from jblas.lowering.tpu.tiles import FEW_COLUMNS, FEW_ROWS, MANY_ROWS
from jblas.primitives.mx.formats import FORMATS

# Device kind, and cores for each device.
CHIPS = {
    "v5e": ("TPU v5 lite", 1),
    "v5p": ("TPU v5", 2),
    "v6e": ("TPU v6 lite", 1),
    "7x": ("TPU7x", 1),
}
SHIPPED_TILES = (*MANY_ROWS, *FEW_ROWS, *FEW_COLUMNS)
EVERYTHING = "alpha c beta bias"


def _ragged(*args, **options):
    """With tiles of 256, two steps along m and n and three along k, the last of each partial."""
    return Problem(267, 301, 555, *args, **options)


def _mx_layouts():
    """Each format on each side, with its blocks along either stored axis and either role."""
    dense = itertools.cycle(("bfloat16", "float32", "bfloat16"))
    for name, axis, trans in itertools.product(FORMATS, ("", "/free"), ("NN", "TT")):
        # These two are stored as other formats are.
        if name not in ("mxfp6_e3m2", "mxint8") or (axis, trans) == ("", "TT"):
            yield _ragged(next(dense), name + axis, trans, out="float32", special="zeros")
    formats = itertools.cycle(("mxfp4", "mxfp6_e2m3", "nvfp4", "mxfp8_e5m2"))
    for trans, axis in itertools.product(("NN", "TT"), ("", "/free")):
        yield _ragged(next(formats) + axis, next(dense), trans, out="float32")


RAGGED = (
    *(_ragged(trans=trans, terms=EVERYTHING, activation="gelu") for trans in ("NN", "TT")),
    *(_ragged("bfloat16", "bfloat16", trans, "bias", "silu") for trans in ("NT", "TN")),
    _ragged("float16", "float16", "NT", EVERYTHING, "sigmoid"),
    _ragged("float16", "bfloat16", special="nonfinite"),
    _ragged("float8_e4m3fn", "float8_e4m3fn", "NT", out="float8_e4m3fn"),
    _ragged("float8_e5m2", "int8", "TN"),
    _ragged("int8", "int8", "TT", EVERYTHING, "relu"),
    _ragged("complex64", "complex64", "NC", EVERYTHING),
    _ragged(terms="alpha=0 c beta"),
    _ragged(terms="alpha c beta=0"),
    Problem(9, 260, 300, terms="alpha* c beta* bias*", batch_a=(2, 1), batch_b=(3,)),
    Problem(1, 1, 1, "bfloat16", "bfloat16"),
    *_mx_layouts(),
    _ragged("mxfp8_e4m3", "mxfp4", "NT", EVERYTHING, "gelu"),
    _ragged("mxfp4/free", "mxfp8_e5m2", "TN", special="nonfinite"),
    _ragged("mxfp6_e3m2", "nvfp4", "NT", special="nonfinite"),
    Problem(9, 260, 300, "bfloat16", "mxfp4", "NT", batch_a=(2, 1), batch_b=(2,)),
)
