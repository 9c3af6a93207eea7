"""The problems that the map, reduce, matvec and solve kernels take, and how to run one on them."""

import dataclasses
import itertools
import re

import jax
import numpy as np
import pytest

import jblas
from jblas import mx
from jblas.check.epilogue import EPILOGUE_CASES
from jblas.check.kernels import only
from jblas.check.quantize import QUANTIZE_CASES, QuantizeProblem
from jblas.check.routine_cases import ROUTINE_CASES
from jblas.check.routine_problem import RoutineProblem
from jblas.lowering.batches import fold_batch
from jblas.lowering.kernel import Kernel
from jblas.primitives.routine import Call

_SERIALS = itertools.count()
_OTHERS = re.compile(r"(sy|he)(mm|rk|r2k)|trmm|rotm?g")


def _is_tiled(problem):
    has_empty_axis = problem.routine in ("gemv", "gbmv") and 0 in problem.sizes[:2]
    return not (_OTHERS.match(problem.routine) or has_empty_axis)


TILED_CASES = [*filter(_is_tiled, ROUTINE_CASES), *EPILOGUE_CASES, *QUANTIZE_CASES]

# One for each way to lay arrays over tiles, at sizes with ragged edges and several tiles.
LAYOUTS = [
    RoutineProblem("axpy", (128 * 75,)),
    RoutineProblem("rot", (4099,), batches=((3,), (3,), (3,))),
    RoutineProblem("iamax", (128 * 75,)),
    RoutineProblem("nrm2", (4099,), batches=((3,),)),
    RoutineProblem("gemv", (70, 1064), flags="N"),
    RoutineProblem("gemv", (300, 261), flags="T"),
    RoutineProblem("symv", (648,), flags="L"),
    RoutineProblem("trmv", (648,), flags="UNU"),
    RoutineProblem("spmv", (300,), flags="U"),
    RoutineProblem("sbmv", (900, 9), flags="L"),
    RoutineProblem("syr2", (648,), flags="L"),
    RoutineProblem("spr", (140,), flags="L"),
    RoutineProblem("tpttr", (67,), flags="U"),
    RoutineProblem("trsv", (140,), flags="UNN"),
    QuantizeProblem((301, 96), "float32", "mxfp4", -1, "rceil", special=True),
    QuantizeProblem((64, 301), "float32", "mxfp8_e4m3", -2, "floor", special=True),
]


@dataclasses.dataclass(frozen=True)
class LargeCall:
    """A call that is only compiled."""

    family: str
    routine: str
    shapes: tuple
    options: tuple = ()
    dtype: str = "float32"

    def __str__(self):
        return " ".join([self.routine, *(str(value) for _, value in self.options), self.dtype])

    def types(self):
        return [jax.ShapeDtypeStruct(shape, self.dtype) for shape in self.shapes]

    def compute(self, operands):
        function = mx.quantize if self.family == "quantize" else getattr(jblas, self.routine)
        return function(*operands, **dict(self.options))


def _large(family, routine, *shapes, **options):
    return LargeCall(family, routine, shapes, tuple(options.items()))


_LONG, _LINE, _SQUARE, _PACKED = (1 << 26,), (8192,), (8192, 8192), (8192 * 8193 // 2,)
LARGE = [
    _large("map", "axpy", (), _LONG, _LONG),
    _large("map", "swap", _LONG, _LONG),
    _large("map", "syr2", _LINE, _LINE, _SQUARE, uplo="L"),
    _large("reduction", "nrm2", _LONG),
    _large("reduction", "iamax", _LONG),
    _large("product", "gemv", _SQUARE, _LINE),
    _large("product", "trmv", _SQUARE, _LINE, trans="T"),
    _large("product", "symv", _SQUARE, _LINE),
    _large("product", "spmv", _PACKED, _LINE),
    _large("product", "sbmv", (9, 1 << 20), (1 << 20,)),
    _large("update", "spr", _LINE, _PACKED),
    _large("repack", "tpttr", _PACKED),
    _large("solve", "trsv", (1024, 1024), (1024,)),
    _large("quantize", "quantize", _SQUARE, format="mxfp4"),
    _large("quantize", "quantize", _SQUARE, format="mxfp8_e4m3", axis=0),
]

# Stands for the matmul kernels, which have tests of their own.
XLA_MATMUL = Kernel("xla", "pallas", lambda call, _: call.reference(), lambda call, _: None)


def in_dtype(problem, dtype):
    return dataclasses.replace(problem, dtype=dtype)


def _with(x, **entries):
    x = np.array(x, np.float32)
    for name, value in entries.items():
        x[int(name[2:])] = value
    return x


_ONES, _LOWER = np.ones(128 * 70, np.float32), np.tril(np.ones((140, 140), np.float32))
_ONE_INFINITE = _with(np.ones(140), at100=np.inf)

# Each has a function, its operands and the result.
SPECIAL_VALUES = {
    "first NaN": (jblas.iamax, [_with(_ONES, at5=np.inf, at8000=np.nan, at4300=np.nan)], 4300),
    "first of equals": (jblas.iamin, [_with(_ONES[1:], at8700=-0.5, at4201=0.5)], 4201),
    "subnormals differ": (jblas.iamax, [_with(0 * _ONES, at3=1e-45, at5000=-3e-45)], 5000),
    "norm of the huge": (jblas.nrm2, [_with(_ONES, at1=1.5e38, at8000=2e38)], 2.5e38),
    "norm with Inf": (jblas.nrm2, [_with(_ONES, at8000=np.inf)], np.inf),
    "norm with NaN": (jblas.nrm2, [_with(_ONES, at1=np.inf, at8000=np.nan)], np.nan),
    "Inf stays below its row": (
        jblas.trmv,
        [_LOWER, _ONE_INFINITE],
        np.where(np.arange(140) < 100, np.arange(1, 141), np.inf),
    ),
    "Inf stays in a diagonal solve": (
        jblas.tbsv,
        [_LOWER[:1] + 1, _ONE_INFINITE],
        _ONE_INFINITE / (_LOWER[0] + 1),
    ),
}


def run_on(kernels, target, function, inputs):
    """Returns `function(inputs)`, with each call on the first of `kernels` that takes it.

    The kernels are traced in place of the primitive, since callbacks fail inside a lowering.
    """
    used = []

    def bind(call):
        call = call.with_one_batch_rank()
        folded = fold_batch(call)
        used.append(next(k for k in kernels[call.family] if k.declines(folded, target) is None))
        result = used[-1].run(folded, target)
        return result if call.multiple_results else result.reshape(call.shape)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Call, "bind", bind)
        # New settings keep these traces apart from the others that the public functions cache.
        with only(f"traced{next(_SERIALS)}", "pallas"):
            result = jax.jit(lambda inputs: function(inputs))(inputs)
    assert used
    return jax.tree.map(np.asarray, result)


def error_on(kernels, target, problem):
    inputs = problem.inputs()
    result = run_on(kernels, target, problem.compute, inputs)
    return problem.error(result, *[inputs] * isinstance(problem, RoutineProblem))
