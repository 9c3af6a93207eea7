"""The names and integers of cuBLAS and cuBLASLt 13.11."""

from typing import Any

import numpy as np

from jblas.handle.errors import Status
from jblas.handle.routine import Routine
from jblas.handle.table import ROUTINES
from jblas.handle.types import COMPLEX_INT8
from jblas.handle.vendors import lt
from jblas.handle.vendors.helpers import Helpers
from jblas.handle.vendors.routines import c_routine
from jblas.handle.vendors.vendor import Vendor, data_types, enumeration

_TYPES = {
    "R_32F=0": "float32",
    "R_64F=1": "float64",
    "R_16F=2": "float16",
    "R_8I=3": "int8",
    "C_32F=4": "complex64",
    "C_64F=5": "complex128",
    "C_16F=6": "complex_float16",
    "C_8I=7": COMPLEX_INT8,
    "R_8U=8": "uint8",
    "R_32I=10": "int32",
    "R_32U=12": "uint32",
    "R_16BF=14": "bfloat16",
    "C_16BF=15": "complex_bfloat16",
    "R_16I=20": "int16",
    "R_16U=22": "uint16",
    "R_64I=24": "int64",
    "R_64U=26": "uint64",
    "R_8F_E4M3=28": "float8_e4m3fn",
    "R_8F_UE4M3=28": "float8_e4m3fn",
    "R_8F_E5M2=29": "float8_e5m2",
    "R_8F_UE8M0=30": "float8_e8m0fnu",
    "R_6F_E2M3=31": "float6_e2m3fn",
    "R_6F_E3M2=32": "float6_e3m2fn",
    "R_4F_E2M1=33": "float4_e2m1fn",
}
_ALGOS = " ".join(
    [
        "DEFAULT=-1 DFALT=-1 DEFAULT_TENSOR_OP=99 DFALT_TENSOR_OP=99 AUTOTUNE=999",
        *(f"ALGO{i}={i}" for i in range(24)),
        *(f"ALGO{i}_TENSOR_OP={100 + i}" for i in range(16)),
    ]
)

CUBLAS = Vendor(
    "cublas",
    {
        "status": enumeration(
            "CUBLAS_STATUS_",
            "SUCCESS NOT_INITIALIZED ALLOC_FAILED=3 INVALID_VALUE=7 ARCH_MISMATCH "
            "MAPPING_ERROR=11 EXECUTION_FAILED=13 INTERNAL_ERROR NOT_SUPPORTED LICENSE_ERROR",
        ),
        "trans": enumeration("CUBLAS_OP_", "N T C HERMITAN=2 CONJG", {x: x for x in "NTC"}.get),
        "uplo": enumeration("CUBLAS_FILL_MODE_", "LOWER UPPER", lambda name: name[0]),
        "fill_mode": enumeration("CUBLAS_FILL_MODE_", "LOWER UPPER FULL"),
        "diag": enumeration("CUBLAS_DIAG_", "NON_UNIT UNIT", lambda name: name[0]),
        "side": enumeration("CUBLAS_SIDE_", "LEFT RIGHT", lambda name: name[0]),
        "handle_pointer_mode": enumeration("CUBLAS_POINTER_MODE_", "HOST DEVICE"),
        "atomics": enumeration("CUBLAS_ATOMICS_", "NOT_ALLOWED ALLOWED"),
        "math": enumeration(
            "CUBLAS_",
            "DEFAULT_MATH TENSOR_OP_MATH PEDANTIC_MATH TF32_TENSOR_OP_MATH "
            "FP32_EMULATED_BF16X9_MATH FP64_EMULATED_FIXEDPOINT_MATH=8 "
            "MATH_DISALLOW_REDUCED_PRECISION_REDUCTION=16",
        ),
        "algo": enumeration("CUBLAS_GEMM_", _ALGOS),
        "compute_type": enumeration(
            "CUBLAS_COMPUTE_",
            "16F=64 16F_PEDANTIC 32F=68 32F_PEDANTIC 64F 64F_PEDANTIC 32I 32I_PEDANTIC "
            "32F_FAST_16F 32F_FAST_16BF 32F_FAST_TF32=77 32F_EMULATED_16BFX9 "
            "64F_EMULATED_FIXEDPOINT",
        ),
        "type": data_types("CUDA_", _TYPES),
        "property": enumeration("", "MAJOR_VERSION MINOR_VERSION PATCH_LEVEL"),
        "order": enumeration("CUBLASLT_ORDER_", lt.ORDERS),
        "epilogue": enumeration("CUBLASLT_EPILOGUE_", lt.EPILOGUES),
        "batch_mode": enumeration("CUBLASLT_BATCH_MODE_", "STRIDED POINTER_ARRAY GROUPED"),
        "pointer_mode": enumeration(
            "CUBLASLT_POINTER_MODE_",
            "HOST DEVICE DEVICE_VECTOR ALPHA_DEVICE_VECTOR_BETA_ZERO ALPHA_DEVICE_VECTOR_BETA_HOST",
        ),
        "scale_mode": enumeration(
            "CUBLASLT_MATMUL_MATRIX_SCALE_",
            "SCALAR_32F VEC16_UE4M3 VEC32_UE8M0 OUTER_VEC_32F VEC128_32F BLK128x128_32F "
            "PER_BATCH_SCALAR_32F VEC16_UE5M3=8 VEC128_MN_K4_UE8M0=12 VEC32_MN_K4_UE8M0",
        ),
        "search": enumeration("CUBLASLT_SEARCH_", "BEST_FIT LIMITED_BY_ALGO_ID"),
        "reduction": enumeration(
            "CUBLASLT_REDUCTION_SCHEME_", "NONE INPLACE COMPUTE_TYPE OUTPUT_TYPE=4 MASK=7"
        ),
        "Layout": enumeration(
            "CUBLASLT_MATRIX_LAYOUT_",
            "TYPE ORDER ROWS COLS LD BATCH_COUNT STRIDED_BATCH_OFFSET PLANE_OFFSET BATCH_MODE",
        ),
        "Matmul": enumeration(
            "CUBLASLT_MATMUL_DESC_",
            "COMPUTE_TYPE SCALE_TYPE POINTER_MODE TRANSA TRANSB TRANSC FILL_MODE EPILOGUE "
            "BIAS_POINTER BIAS_BATCH_STRIDE=10 EPILOGUE_AUX_POINTER EPILOGUE_AUX_LD "
            "EPILOGUE_AUX_BATCH_STRIDE ALPHA_VECTOR_BATCH_STRIDE SM_COUNT_TARGET "
            "A_SCALE_POINTER=17 B_SCALE_POINTER "
            "C_SCALE_POINTER D_SCALE_POINTER AMAX_D_POINTER EPILOGUE_AUX_DATA_TYPE "
            "EPILOGUE_AUX_SCALE_POINTER EPILOGUE_AUX_AMAX_POINTER FAST_ACCUM BIAS_DATA_TYPE "
            "A_SCALE_MODE=31 B_SCALE_MODE C_SCALE_MODE D_SCALE_MODE EPILOGUE_AUX_SCALE_MODE "
            "D_OUT_SCALE_POINTER D_OUT_SCALE_MODE EMULATION_DESCRIPTOR ALPHA_BATCH_STRIDE "
            "BETA_BATCH_STRIDE BATCH_INVARIANCE_FLAGS",
        ),
        "Transform": enumeration("CUBLASLT_MATRIX_TRANSFORM_DESC_", lt.TRANSFORM_ATTRIBUTES),
        "Preference": enumeration(
            "CUBLASLT_MATMUL_PREF_",
            "SEARCH_MODE MAX_WORKSPACE_BYTES REDUCTION_SCHEME_MASK=3 MIN_ALIGNMENT_A_BYTES=5 "
            "MIN_ALIGNMENT_B_BYTES MIN_ALIGNMENT_C_BYTES MIN_ALIGNMENT_D_BYTES MAX_WAVES_COUNT "
            "IMPL_MASK=12",
        ),
        "Algo": enumeration(
            "CUBLASLT_ALGO_CONFIG_",
            "ID TILE_ID SPLITK_NUM REDUCTION_SCHEME CTA_SWIZZLING CUSTOM_OPTION STAGES_ID "
            "INNER_SHAPE_ID CLUSTER_SHAPE_ID",
        ),
    },
    null_handle=Status.NOT_INITIALIZED,
)

_NOT_IN_CUBLAS = ("sgemm3m", "colwise_mul", "complex_mat_dot")
_EXTENSIONS = ("syrkx", "herkx", "geam", "dgmm", "tpttr", "trttp")
_FACTORISATIONS = ("getrf", "getrs", "getri", "matinv", "geqrf", "gels")
_WITHOUT_64 = ("rotg", "rotmg", "tpttr", "trttp", *_FACTORISATIONS)
_V2_HELPERS = """
    create destroy get_version set_stream get_stream set_workspace set_pointer_mode get_pointer_mode
"""
_COPIES = " ".join(
    f"{x}_{y}{z}" for x in ("set", "get") for y in ("vector", "matrix") for z in ("", "_async")
)
_OTHER_HELPERS = """
    get_property get_status_name get_status_string
    set_math_mode get_math_mode set_atomics_mode get_atomics_mode
"""


def _routines(routine: Routine) -> dict[str, Any]:
    """A routine under each of its names: those that BLAS has end in `_v2` behind a macro."""
    name, operation = f"cublas{routine.c_name}", routine.operation.name
    is_v2 = not ("_" in routine.name or routine.name.endswith("3m") or operation in _EXTENSIONS)
    names = [name, f"{name}_v2"] if is_v2 and routine.name != "hgemm" else [name]
    found = dict.fromkeys(names, c_routine(CUBLAS, name, routine))
    if operation not in _WITHOUT_64:
        wide = found[name]
        if operation.startswith("iam"):
            rows = [{**row, "result": np.dtype("int64")} for row in routine.rows]
            wide = c_routine(CUBLAS, f"{name}_64", routine.replace(rows=rows))
        found |= {f"{x}_64": wide for x in names}
    return found


def names() -> dict[str, Any]:
    """Everything in `jblas.cublas`."""
    helpers = Helpers(CUBLAS)
    found: dict[str, Any] = CUBLAS.constants()
    for listing, end in ((_V2_HELPERS, "_v2"), (_COPIES, "_64"), (_OTHER_HELPERS, "")):
        for name, function in helpers.functions("cublas", listing).items():
            found[name] = found[name + end] = function
    for routine in ROUTINES.values():
        found |= {} if routine.name in _NOT_IN_CUBLAS else _routines(routine)
    return found | lt.CublasLt(CUBLAS).functions("cublasLt", lt.FUNCTIONS)
