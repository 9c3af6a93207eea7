"""The names and integers of aclblas and aclblasLt, from CANN's ops-blas."""

from collections.abc import Mapping
from typing import Any

from jblas.handle.errors import Status, invalid
from jblas.handle.parameters import integer
from jblas.handle.routine import Routine
from jblas.handle.table import ROUTINES
from jblas.handle.vendors import lt
from jblas.handle.vendors.helpers import Helpers
from jblas.handle.vendors.routines import c_routine
from jblas.handle.vendors.vendor import Enumeration, Vendor, data_types, enumeration
from jblas.primitives.dtypes import F16, F32

_TYPES = {
    "FLOAT=0": "float32",
    "FLOAT16=1": "float16",
    "INT8=2": "int8",
    "INT32=3": "int32",
    "UINT8=4": "uint8",
    "INT16=6": "int16",
    "UINT16=7": "uint16",
    "UINT32=8": "uint32",
    "INT64=9": "int64",
    "UINT64=10": "uint64",
    "DOUBLE=11": "float64",
    "COMPLEX64=16": "complex64",
    "COMPLEX128=17": "complex128",
    "BF16=27": "bfloat16",
    "COMPLEX32=33": "complex_float16",
    "FLOAT8_E5M2=35": "float8_e5m2",
    "FLOAT8_E4M3FN=36": "float8_e4m3fn",
    "FLOAT8_E8M0=37": "float8_e8m0fnu",
    "FLOAT6_E3M2=38": "float6_e3m2fn",
    "FLOAT6_E2M3=39": "float6_e2m3fn",
    "FLOAT4_E2M1=40": "float4_e2m1fn",
}

ACLBLAS = Vendor(
    "aclblas",
    {
        "status": enumeration(
            "ACLBLAS_STATUS_",
            "SUCCESS NOT_INITIALIZED ALLOC_FAILED INVALID_VALUE MAPPING_ERROR EXECUTION_FAILED "
            "INTERNAL_ERROR NOT_SUPPORTED ARCH_MISMATCH HANDLE_IS_NULLPTR INVALID_ENUM UNKNOWN",
        ),
        "trans": enumeration("ACLBLAS_OP_", "N=111 T C"),
        "uplo": enumeration("ACLBLAS_", "UPPER=121 LOWER", lambda name: name[0]),
        "diag": enumeration("ACLBLAS_", "NON_UNIT=131 UNIT", lambda name: name[0]),
        "side": enumeration("ACLBLAS_SIDE_", "LEFT=141 RIGHT", lambda name: name[0]),
        "algo": enumeration("ACLBLAS_GEMM_", "DEFAULT " + " ".join(f"ALGO{i}" for i in range(8))),
        "compute_type": enumeration(
            "ACLBLAS_COMPUTE_",
            "16F 16F_PEDANTIC 32F 32F_PEDANTIC 32F_FAST_16F 32F_FAST_16BF 32F_FAST_TF32 64F "
            "64F_PEDANTIC 32I 32I_PEDANTIC",
        ),
        "type": data_types("ACL_", _TYPES),
        "property": enumeration("ACLBLASLT_PROPERTY_", "MAJOR_VERSION MINOR_VERSION PATCH_LEVEL"),
        "order": enumeration("ACLBLASLT_ORDER_", lt.ORDERS),
        "epilogue": enumeration(
            "ACLBLASLT_EPILOGUE_",
            f"{lt.EPILOGUES} SIGMOID=1024 SWISH_EXT=65536 SWISH_BIAS_EXT=65540 CLAMP_EXT=131072 "
            "CLAMP_BIAS_EXT=131076 CLAMP_AUX_EXT=131200 CLAMP_AUX_BIAS_EXT=131204",
        ),
        # The header has the attribute and no constants for it.
        "pointer_mode": Enumeration({}, {0: "HOST", 1: "DEVICE"}),
        "Layout": enumeration(
            "ACLBLASLT_MATRIX_LAYOUT_", "BATCH_COUNT STRIDED_BATCH_OFFSET TYPE ORDER ROWS COLS LD"
        ),
        "Matmul": enumeration(
            "ACLBLASLT_MATMUL_DESC_",
            "TRANSA TRANSB EPILOGUE BIAS_POINTER BIAS_DATA_TYPE A_SCALE_POINTER B_SCALE_POINTER "
            "C_SCALE_POINTER D_SCALE_POINTER EPILOGUE_AUX_SCALE_POINTER EPILOGUE_AUX_POINTER "
            "EPILOGUE_AUX_LD EPILOGUE_AUX_BATCH_STRIDE POINTER_MODE AMAX_D_POINTER "
            "EPILOGUE_AUX_DATA_TYPE=22 A_SCALE_MODE=31 B_SCALE_MODE COMPUTE_INPUT_TYPE_A_EXT=100 "
            "COMPUTE_INPUT_TYPE_B_EXT EPILOGUE_ACT_ARG0_EXT EPILOGUE_ACT_ARG1_EXT",
        ),
        "Transform": enumeration("ACLBLASLT_MATRIX_TRANSFORM_DESC_", lt.TRANSFORM_ATTRIBUTES),
        "Preference": enumeration("ACLBLASLT_MATMUL_PREF_", "SEARCH_MODE MAX_WORKSPACE_BYTES"),
        "Algo": enumeration(
            "ACLBLASLT_ALGO_CONFIG_",
            "ID TILE_ID STAGES_ID SPLITK_NUM REDUCTION_SCHEME CUSTOM_OPTION INNER_SHAPE_ID",
        ),
    },
    null_handle=Status.HANDLE_IS_NULLPTR,
)

# Those whose names and arguments are cuBLAS's.
_SHARED = """
    isamax icamax isamin icamin sasum scasum saxpy caxpy axpy_ex scopy sdot dot_ex cdotu cdotc
    snrm2 scnrm2 srot csrot rot_ex srotg crotg srotm srotmg sscal cscal csscal sswap cswap
    sgemv cgemv sgbmv cgbmv ssymv csymv ssbmv sspmv strmv ctrmv stbmv stpmv ctpmv strsv ctrsv
    stbsv ctbsv stpsv ctpsv sger cgeru cgerc ssyr ssyr2 csyr2 sspr sspr2 chpr
    sgemm cgemm sgemm3m ssymm csymm chemm ssyrk csyrk cherk ssyr2k csyr2k cher2k ssyrkx strmm
    strsm ctrsm sgemv_batched cgemv_batched hshgemv_batched hssgemv_batched tstgemv_batched
    tssgemv_batched sgemv_strided_batched hshgemv_strided_batched hssgemv_strided_batched
    tstgemv_strided_batched tssgemv_strided_batched sgemm_batched cgemm_batched
    sgemm_strided_batched gemm_ex gemm_batched_ex gemm_grouped_batched_ex gemm_strided_batched_ex
    strsm_batched sgetrf_batched cgetrf_batched sgetri_batched cgetri_batched sgetrs_batched
    smatinv_batched sgeqrf_batched sgeam cgeam sdgmm cdgmm stpttr strttp colwise_mul complex_mat_dot
"""
# Level 1 routines that refuse what BLAS takes: a negative n, and an increment of 0.
_REFUSE_NEGATIVE = ("isamax", "icamax", "axpy_ex")
_REFUSE_ZERO = ("sswap", "cswap", "axpy_ex", "rot_ex", "snrm2", "scnrm2", "nrm2_ex")
_HELPERS = """
    create destroy get_version set_stream get_stream set_workspace get_status_name get_status_string
"""


def _own_routines() -> dict[str, Routine]:
    def taking(name: str, parameters: str, **changes: Any) -> Routine:
        return ROUTINES[name].replace(parameters=tuple(parameters.split()), **changes)

    gemm = " ".join(ROUTINES["sgemm"].parameters)
    return {
        "Iamax": ROUTINES["isamax"],
        "Scalex": ROUTINES["scal_ex"],
        "Scopy_legacy": taking("scopy", "x y n incx incy"),
        "Ccopy": taking("ccopy", "x y n incx incy"),
        "Snrm2Ex": taking(
            "nrm2_ex", "x_type x n incx result", rows=[{"*": x, "result": F32} for x in (F32, F16)]
        ),
        "SgemmEx": taking("sgemm", f"{gemm} algo"),
        "SgemmGroupedBatched": taking("sgemm_grouped_batched", f"group_count {gemm} group_size"),
        "SgelsBatched": taking(
            "sgels_batched", "trans m n nrhs A lda C ldc info_array batch_count"
        ),
    }


def _c_routine(name: str, routine: Routine) -> Any:
    def check(arguments: Mapping[str, Any]) -> None:
        if routine.name in _REFUSE_NEGATIVE and integer("n", arguments["n"]) < 0:
            raise invalid("n", f"must not be negative, got {arguments['n']}")
        for increment in ("incx", "incy") if routine.name in _REFUSE_ZERO else ():
            if integer(increment, arguments.get(increment, 1)) == 0 < integer("n", arguments["n"]):
                raise invalid(increment, "must not be 0")

    is_strict = routine.name in _REFUSE_NEGATIVE + _REFUSE_ZERO
    return c_routine(ACLBLAS, name, routine, check if is_strict else None)


def names() -> dict[str, Any]:
    """Everything in `jblas.aclblas`."""
    shared = {ROUTINES[name].c_name: ROUTINES[name] for name in _SHARED.split()}
    routines = {f"aclblas{name}": x for name, x in (shared | _own_routines()).items()}
    return {
        **ACLBLAS.constants(),
        **Helpers(ACLBLAS).functions("aclblas", _HELPERS),
        **{name: _c_routine(name, routine) for name, routine in routines.items()},
        **lt.AclblasLt(ACLBLAS).functions("aclblasLt", lt.FUNCTIONS),
    }
