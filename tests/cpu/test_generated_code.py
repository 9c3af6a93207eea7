"""The vector code for each instruction set, and the runtime under load."""

import concurrent.futures
import ctypes
import dataclasses
import pathlib

import jax
import jax.numpy as jnp
import llvmlite.binding as llvm
import numpy as np
import pytest
import scipy
from numpy.testing import assert_allclose, assert_array_equal

import jblas
from jblas import mx
from jblas.check.cases import CASES
from jblas.check.command import kernel_error
from jblas.check.problem import ACTIVATIONS_IN_FLOAT64, Problem
from jblas.check.routine_cases import ROUTINE_CASES
from jblas.lowering.cpu import GEMM_KERNELS, machine, openblas
from jblas.lowering.kernel import Target
from jblas.primitives.gemm import Gemm
from jblas.primitives.mx.formats import FORMATS

HOST = machine.host()
KERNELS = {kernel.name: kernel for kernel in GEMM_KERNELS}


def run(name, **fields):
    call = Gemm(**fields, out_dtype=np.dtype("float32"))
    return jax.jit(lambda call: KERNELS[name].run(call, Target("cpu")))(call)


@pytest.mark.thorough
@pytest.mark.parametrize("problem", CASES[1::4], ids=str)
def test_cases(each_machine, problem):
    errors = [kernel_error(name, problem) for name in ("small", "skinny", "blocked")]
    assert max(error for error in errors if error is not None) <= 1


@pytest.mark.thorough
@pytest.mark.parametrize("problem", ROUTINE_CASES[::3], ids=str)
@pytest.mark.parametrize("each_machine", ["no AVX-512", "portable"], indirect=True)
def test_routine_cases(each_machine, problem):
    with jax.enable_x64(problem.needs_x64), jblas.use_backend("native"):
        inputs = problem.inputs()
        # A new function, so that no lowering for another machine is reused.
        assert problem.error(jax.jit(lambda x: problem.compute(x))(inputs), inputs) <= 1


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("blocks_in_rows", [True, False])
def test_decoders_on_every_code_and_ordinary_scale(each_machine, format, blocks_in_rows):
    fmt = FORMATS[format]
    least, greatest = fmt.ordinary_scales
    scales = np.uint8(range(256) if fmt.scale_format else [*range(least, greatest + 1), 255])
    tensor_scale = 1.7 * 2.0 ** (least - 127) if fmt.scale_format else None
    codes = np.resize(np.arange(1 << fmt.bits, dtype=np.uint8), (1, 256 * len(scales)))
    scales = scales.repeat(256 // fmt.block if blocks_in_rows else 256)[None]
    w = mx.from_codes(codes, scales, format, int(blocks_in_rows), tensor_scale)
    for name in ("skinny", "blocked"):
        assert_array_equal(run(name, a=jnp.ones((1, 1)), b=w.storage), mx.dequantize(w))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"])
def test_every_narrow_float_is_read_and_written_exactly(each_machine, dtype):
    bits = 8 * np.dtype(dtype).itemsize
    x = np.arange(1 << bits, dtype=f"uint{bits}").view(dtype)[None]
    with np.errstate(invalid="ignore"):
        wide = x.astype(np.float32)
        kept = ~(np.abs(wide) < 2.0**-126)
    assert_array_equal(
        np.asarray(run("skinny", a=jnp.ones((1, 1)), b=jnp.asarray(x)))[kept], wide[kept]
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_results_round_to_nearest_even(dtype):
    bits = np.arange(1 << 20, dtype=np.uint32) << 12
    x = np.concatenate([bits, bits | 0xFFF]).view(np.float32)[None]
    with np.errstate(invalid="ignore", over="ignore"), jblas.use_backend("native"):
        x = np.where(np.abs(x) < 2.0**-126, np.float32(0), x)
        got = jblas.gemm(jnp.ones((1, 1)), x, out_dtype=dtype)
        assert_array_equal(np.asarray(got).astype("float32"), x.astype(dtype).astype("float32"))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_sigmoid_is_accurate_over_the_whole_range(x64, dtype):
    info = np.finfo(dtype)
    x = np.linspace(-1.2, 1.2, 100_001) * np.log(info.max)
    x = np.append(x, [info.max, info.min, np.inf, -np.inf, np.nan]).astype(dtype)[None]
    with jblas.use_backend("native"):
        got = jblas.gemm(jnp.ones((1, 1), dtype), x, activation="sigmoid")
    wanted = ACTIVATIONS_IN_FLOAT64["sigmoid"](x.astype(np.float64))
    assert_allclose(got, wanted, rtol=3 * info.eps, atol=info.smallest_normal)


def test_generators_compile_for_arm(monkeypatch):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    arm = machine.Machine("aarch64-unknown-linux-gnu", "generic", ("dotprod", "neon"))
    listings = []

    def compile_only(module, _, target_machine):
        target = target_machine.target_machine()
        listings.append(target.emit_assembly(machine.optimize(module, target)))
        return len(listings)

    monkeypatch.setattr(machine, "host", lambda: arm)
    monkeypatch.setattr(machine, "compile_function", compile_only)
    monkeypatch.setattr(jax.ffi, "register_ffi_target", lambda *_, **__: None)
    for name, format in (("skinny", "mxfp4"), ("blocked", "mxfp8_e4m3/free"), ("small", "float32")):
        call = Problem(3, 70, 100, "bfloat16", format, "NT", "bias", "gelu").call()
        jax.eval_shape(lambda call, name=name: KERNELS[name].run(call, Target("cpu")), call)
    for name, rows in (("small", 3), ("complex_vector", 1), ("skinny", 16)):
        kinds = ("float32", "mxfp4") if name == "skinny" else ("complex64",) * 2
        call = Problem(rows, 70, 100, *kinds, "NT").call()
        jax.eval_shape(lambda call, name=name: KERNELS[name].run(call, Target("cpu")), call)
    a = jax.ShapeDtypeStruct((40, 40), np.float32)
    with jblas.use_backend("native"):
        for format, axis in (("mxfp4", 1), ("nvfp4", 0), ("mxfp6_e2m3", 1)):
            jax.jit(
                lambda a, b, w=(format, axis): mx.quantize(a, "mxint8") @ mx.quantize(b, *w).T
            ).lower(a, a)
        for f in (jblas.trsm, jblas.syr2k, lambda a, b: jblas.hemv(a * 1j, b[0]) + jblas.nrm2(b)):
            jax.jit(lambda a, b, f=f: f(a, b)).lower(a, a)
    assert "fmla" in "".join(listings) and "sdot" in "".join(listings)


@pytest.mark.parametrize("cores", [1, 3, 16])
@pytest.mark.parametrize(
    "problem", [Problem(300, 500, 200), Problem(2, 3000, 900, b="mxfp4")], ids=str
)
def test_any_number_of_cores(monkeypatch, cores, problem):
    monkeypatch.setattr(machine, "core_count", lambda: cores)
    errors = [kernel_error(name, problem) for name in KERNELS]
    assert max(error for error in errors if error is not None) <= 1


@pytest.mark.parametrize("kinds", [("float32", "mxfp4"), ("complex64", "complex64")])
def test_threads_at_once_get_the_same_bits(kinds):
    problem = Problem(200, 300, 400, *kinds)
    inputs, compute = problem.inputs(), jax.jit(problem.compute)
    first = np.asarray(compute(inputs))
    assert problem.error(first) <= 1
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        for result in threads.map(lambda _: np.asarray(compute(inputs)), range(100)):
            assert_array_equal(result, first)


def test_threads_may_compile_the_same_new_kernel_at_once():
    problems = [Problem(7, 70 + i, 200, "float16", "mxfp8_e5m2", "NT", "c") for i in range(8)]
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        assert max(threads.map(lambda problem: kernel_error("skinny", problem), problems)) <= 1


def test_scratch_is_under_a_quarter_of_the_dense_weight(monkeypatch):
    monkeypatch.setattr(machine, "core_count", lambda: 2)
    x, w = (jax.ShapeDtypeStruct((rows, 4096), np.float32) for rows in (512, 4096))
    w = jax.eval_shape(lambda w: mx.quantize(w, "mxfp4"), w)
    memory = jax.jit(lambda x, w: x @ w.T).lower(x, w).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4096 * 4096 * 4 / 4


def test_scipy_keeps_its_own_threads():
    bundled = pathlib.Path(scipy.__file__).parent.with_name("scipy.libs")
    path = next(bundled.glob("libscipy_openblas*.so"), None)
    if path is None:
        pytest.skip("this SciPy bundles no OpenBLAS")
    shared = ctypes.CDLL(str(path))
    before = shared.scipy_openblas_get_num_threads()
    private = openblas._private_copy.__wrapped__()
    assert (private.scipy_openblas_get_num_threads(), shared.scipy_openblas_get_num_threads()) == (
        1,
        before,
    )
    assert (
        ctypes.cast(private.scipy_sgemm_, ctypes.c_void_p).value
        != ctypes.cast(shared.scipy_sgemm_, ctypes.c_void_p).value
    )


def test_with_a_scipy_that_bundles_no_openblas(monkeypatch):
    monkeypatch.setattr(openblas, "_private_copy", lambda: None)
    monkeypatch.setattr(openblas, "routine", openblas.routine.__wrapped__)
    # Another machine name gets freshly generated code.
    monkeypatch.setattr(machine, "host", lambda: dataclasses.replace(HOST, cpu="generic"))
    assert kernel_error("openblas", Problem(300, 200, 250, terms="bias", batch_b=(2,))) <= 1
