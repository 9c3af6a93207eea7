"""`jblas.cublas` and `jblas.aclblas`."""

import importlib.util
import pathlib

import numpy as np
import pytest
from handle_oracle import LAPACK, SCALAR, Problem
from numpy.testing import assert_allclose, assert_array_equal

from jblas import Buffer, Stream
from jblas import aclblas as acl
from jblas import cublas as cu
from jblas.handle.parameters import kind_of
from jblas.handle.vendors.huawei import ACLBLAS
from jblas.handle.vendors.nvidia import CUBLAS


def f32(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize(
    ("module", "numbers"),
    [
        (
            cu,
            "CUBLAS_STATUS_INVALID_VALUE=7 CUBLAS_STATUS_NOT_SUPPORTED=15 CUBLAS_OP_C=2 "
            "CUDA_R_16BF=14 CUBLAS_FILL_MODE_UPPER=1 CUBLAS_COMPUTE_32I=72 "
            "CUBLAS_COMPUTE_32F_FAST_16BF=75 CUBLAS_COMPUTE_32F_EMULATED_16BFX9=78 "
            "CUBLAS_TF32_TENSOR_OP_MATH=3 CUBLAS_GEMM_DEFAULT=-1 CUBLASLT_MATMUL_DESC_EPILOGUE=7 "
            "CUBLASLT_MATMUL_DESC_AMAX_D_POINTER=21 CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE=26 "
            "CUBLASLT_MATMUL_DESC_D_OUT_SCALE_MODE=37 CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT=5 "
            "CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0=2",
        ),
        (
            acl,
            "ACLBLAS_STATUS_INVALID_VALUE=3 ACLBLAS_STATUS_HANDLE_IS_NULLPTR=9 ACLBLAS_OP_C=113 "
            "ACLBLAS_LOWER=122 ACLBLAS_UNIT=132 ACLBLAS_COMPUTE_32I=9 ACLBLAS_GEMM_ALGO7=8 "
            "ACL_BF16=27 ACLBLASLT_MATMUL_DESC_AMAX_D_POINTER=14 ACLBLASLT_MATRIX_LAYOUT_LD=6",
        ),
    ],
)
def test_the_vendors_integers(module, numbers):
    wanted = {name: int(x) for name, x in (word.split("=") for word in numbers.split())}
    assert {name: getattr(module, name) for name in wanted} == wanted


def routines_of(module):
    found = {getattr(module, name): name for name in module.__all__[::-1]}
    routines = {name: f.routine for f, name in found.items() if hasattr(f, "routine")}
    is_plain = lambda x: x.operation.name not in LAPACK + SCALAR and x.batching != "grouped"  # noqa: E731
    return [(module, name) for name, x in routines.items() if is_plain(x)]


@pytest.mark.parametrize(
    ("module", "name"),
    [
        pytest.param(*x, id=x[1], marks=[pytest.mark.thorough] * (x[1].endswith(("Ex", "Batched"))))
        for x in routines_of(cu) + routines_of(acl)
    ],
)
def test_every_routine_under_its_c_name(h, module, name):
    function, vendor = getattr(module, name), CUBLAS if module is cu else ACLBLAS
    routine = function.routine
    problem = Problem(routine, np.random.default_rng(0))
    buffers = {name: Buffer(x) for name, x in problem.memory.items()}
    arguments = problem.arguments(routine.parameters, buffers)
    for i, (parameter, value) in enumerate(zip(routine.parameters, arguments, strict=True)):
        if (kind := kind_of(parameter)) in ("flag", "type", "compute_type"):
            arguments[i] = vendor[parameter.rstrip("ab") if kind == "flag" else kind].number(value)
    assert function(h, *arguments) == 0
    problem.check(buffers)


def test_a_cublas_port(residence):
    status, handle = cu.cublasCreate_v2()
    assert status == cu.CUBLAS_STATUS_SUCCESS
    a, x, y = Buffer.zeros(6), Buffer.zeros(2), Buffer.zeros(2)
    assert not cu.cublasSetMatrix(2, 2, 4, f32(1, 3, 2, 4), 2, a, 3)
    assert not cu.cublasSetVectorAsync(2, 4, f32(1, 9, -1), 2, x, 1, 0)
    assert not cu.cublasSetPointerMode(handle, cu.CUBLAS_POINTER_MODE_DEVICE)
    assert cu.cublasGetPointerMode_v2(handle) == (0, cu.CUBLAS_POINTER_MODE_DEVICE)
    scalar, index = Buffer.zeros(2), np.zeros((), np.int64)
    assert not cu.cublasSdot(handle, 2, x, 1, x, 1, scalar + 1)
    assert not cu.cublasSgemv_v2(handle, cu.CUBLAS_OP_T, 2, 2, scalar + 1, a, 3, x, 1, 0.0, y, 1)
    assert not cu.cublasIsamax_v2_64(handle, 6, a, 1, index)
    assert not cu.cublasGetVector(2, 4, y, 1, result := f32(0, 0), 1)
    assert (index, *result) == (5, -4, -4)
    assert cu.cublasGetVersion(handle) == (0, 131100) and cu.cublasLtGetVersion() == 131100
    assert cu.cublasGetProperty(cu.MINOR_VERSION) == (0, 11)
    assert not cu.cublasDestroy(handle)
    assert cu.cublasDestroy(handle) == cu.CUBLAS_STATUS_NOT_INITIALIZED


def test_rotations_write_through_their_pointers(h, residence):
    v = Buffer(f32(3, 4, 9, 9))
    assert not cu.cublasSrotg(h, v, v + 1, v + 2, v + 3)
    assert_allclose(v, [5, 5 / 3, 0.6, 0.8], 1e-6)
    scalars, param = f32(1, 1, 2), f32(9, 9, 9, 9, 9)
    assert not acl.aclblasSrotmg(h, scalars, scalars[1:], scalars[2:], 1.0, param)
    assert_allclose([*scalars, *param], [0.8, 0.8, 2.5, 0, 9, -0.5, 0.5, 9], 1e-6)


def test_a_failure_has_the_vendors_status_and_a_message(h, caplog):
    x = f32(1, 2)
    for gemv, n, t, invalid, null in (
        (cu.cublasSgemv, cu.CUBLAS_OP_N, acl.ACLBLAS_OP_T, 7, 1),
        (acl.aclblasSgemv, acl.ACLBLAS_OP_N, cu.CUBLAS_OP_T, 3, 9),
    ):
        status = gemv(h, n, 2, 1, 1, x, 1, x, 1, 0, x, 1)
        assert (status, status.argument) == (invalid, "lda")
        assert f"{gemv.__name__}: lda must be at least 2" in status.message in caplog.text
        assert gemv(h, t, 1, 1, 1, x, 1, x, 1, 0, x, 1).argument == "trans"
        assert gemv(None, n, 1, 1, 1, x, 1, x, 1, 0, x, 1) == null
    assert_array_equal(x, [1, 2])
    assert acl.aclblasGetStatusString(status) == status.message
    assert cu.cublasGetStatusName(15) == "CUBLAS_STATUS_NOT_SUPPORTED"
    assert "not supported" in cu.cublasGetStatusString(15)
    assert acl.aclblasLtDestroy(None) == acl.ACLBLAS_STATUS_NOT_INITIALIZED
    assert cu.cublasSetVector(1, 8, x, 1, x, 1).argument == "elem_size"


def test_each_vendor_has_its_own_type_table(h):
    fp8, half, single = np.ones(1, "float8_e4m3fn"), np.ones(1, np.float16), f32(0)

    def cublas(a, a_type, c, c_type):
        matrices = a, a_type, 1, a, a_type, 1, 0, c, c_type, 1
        return cu.cublasGemmEx(h, 0, 0, 1, 1, 1, 2, *matrices, cu.CUBLAS_COMPUTE_32F, -1)

    def aclblas(a, a_type, c, c_type):
        matrices = a, a_type, 1, a, a_type, 1, 0, c, c_type, 1
        return acl.aclblasGemmEx(h, 111, 111, 1, 1, 1, 3, *matrices, acl.ACLBLAS_COMPUTE_32F, 0)

    assert cublas(fp8, cu.CUDA_R_8F_E4M3, half, cu.CUDA_R_16F) == cu.CUBLAS_STATUS_NOT_SUPPORTED
    assert aclblas(half, acl.ACL_FLOAT16, single, acl.ACL_FLOAT) == acl.ACLBLAS_STATUS_NOT_SUPPORTED
    assert not cublas(half, cu.CUDA_R_16F, single, cu.CUDA_R_32F)
    assert not aclblas(fp8.view(np.uint8), acl.ACL_FLOAT8_E4M3FN, half, acl.ACL_FLOAT16)
    assert (single[0], half[0]) == (2, 3)


def test_handle_state(h):
    mode = cu.CUBLAS_TF32_TENSOR_OP_MATH | cu.CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION
    assert not cu.cublasSetMathMode(h, mode) and cu.cublasSetMathMode(h, 7)
    assert cu.cublasGetMathMode(h) == (0, 19) and h.get_math_mode() == "TF32_TENSOR_OP_MATH"
    workspace = Buffer.zeros(1024, "uint8")
    assert cu.cublasSetWorkspace(h, workspace, 2048) and acl.aclblasSetWorkspace(h, None, 16)
    assert not cu.cublasSetWorkspace(h, workspace, 512)
    assert not acl.aclblasSetWorkspace(h, workspace, 16) and h.get_workspace() == 512
    assert not acl.aclblasSetStream(h, stream := Stream())
    assert cu.cublasGetStream(h) == (0, stream) and h.get_workspace() is None


def test_what_only_aclblas_does(h):
    x, y = f32(1, 2, 3, 4), f32(0, 0, 0, 0)
    assert not acl.aclblasSswap(h, 2, x, 2, y, -1) and not acl.aclblasSswap(h, -1, x, 1, y, 1)
    assert_array_equal([x, y], [[0, 2, 0, 4], [3, 1, 0, 0]])
    assert acl.aclblasSswap(h, 2, x, 0, y, 1).argument == "incx"
    assert acl.aclblasIsamax(h, -1, x, 1, np.zeros(1, np.int32)).argument == "n"
    one, n = [1], [acl.ACLBLAS_OP_N]
    arrays = [x[1:]], one, [x[3:]], one, [0.0], [y], one
    assert not acl.aclblasSgemmGroupedBatched(h, 1, n, n, one, one, one, [2.0], *arrays, one)
    assert y[0] == 16
    info = np.ones(1, np.int32)
    assert not acl.aclblasSgelsBatched(h, n[0], 2, 1, 1, [f32(1, 1)], 2, [y], 2, info, 1)
    assert_allclose([y[0], info[0]], [8.5, 0], 1e-6)


def test_the_stubs_are_current():
    path = pathlib.Path(__file__).parents[2] / "tools" / "make_stubs.py"
    spec = importlib.util.spec_from_file_location("make_stubs", path)
    spec.loader.exec_module(script := importlib.util.module_from_spec(spec))
    for stub, text in script.stubs().items():
        assert stub.read_text() == text, "run tools/make_stubs.py"
