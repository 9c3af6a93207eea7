"""The settings of an Lt call. Their fields are named as the vendors' attributes are."""

from typing import Any, NamedTuple


class Matmul(NamedTuple):
    compute_type: str
    scale_type: Any
    pointer_mode: str = "HOST"
    transa: str = "N"
    transb: str = "N"
    transc: str = "N"
    fill_mode: str = "FULL"
    epilogue: str = "DEFAULT"
    epilogue_aux_ld: int = 0
    epilogue_aux_data_type: Any = None
    bias_data_type: Any = None
    bias_batch_stride: int = 0
    epilogue_aux_batch_stride: int = 0
    alpha_vector_batch_stride: int = 0
    a_scale_mode: str = "SCALAR_32F"
    b_scale_mode: str = "SCALAR_32F"
    c_scale_mode: str = "SCALAR_32F"
    d_scale_mode: str = "SCALAR_32F"
    epilogue_aux_scale_mode: str = "SCALAR_32F"
    d_out_scale_mode: str = "SCALAR_32F"
    # The bounds of a clamp.
    epilogue_act_arg0_ext: float = 0.0
    epilogue_act_arg1_ext: float = 0.0
    # These two permit a slower or a less accurate kernel, and change nothing here.
    sm_count_target: int = 0
    fast_accum: int = 0
    # A plan has the dtype of each pointer in its place.
    bias_pointer: Any = None
    epilogue_aux_pointer: Any = None
    a_scale_pointer: Any = None
    b_scale_pointer: Any = None
    c_scale_pointer: Any = None
    d_scale_pointer: Any = None
    epilogue_aux_scale_pointer: Any = None
    d_out_scale_pointer: Any = None
    amax_d_pointer: Any = None
    epilogue_aux_amax_pointer: Any = None


POINTERS = tuple(name for name in Matmul._fields if name.endswith("_pointer"))


class Transform(NamedTuple):
    scale_type: Any
    pointer_mode: str = "HOST"
    transa: str = "N"
    transb: str = "N"


class Preference(NamedTuple):
    max_workspace_bytes: int = 0
    # Every kernel meets these, whatever they are.
    search_mode: int = 0
    reduction_scheme_mask: int = 7
    min_alignment_a_bytes: int = 256
    min_alignment_b_bytes: int = 256
    min_alignment_c_bytes: int = 256
    min_alignment_d_bytes: int = 256
    max_waves_count: float = 0.0
