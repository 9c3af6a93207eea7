"""Checks the descriptors of an Lt matmul, and plans the call."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jblas.handle.errors import invalid, unsupported
from jblas.handle.lt.descriptors import POINTERS, Matmul
from jblas.handle.lt.layout import BYTE, FP4, Layout
from jblas.handle.lt.product import BLOCKS, PAIRED_UE8M0, Epilogue, Problem, compute, k_axis
from jblas.handle.plan import Operand, Plan, Program
from jblas.handle.types import GEMM_EX
from jblas.handle.window import Window
from jblas.primitives.dtypes import BF16, E4M3, E5M2, F16, F32, INT8, INT32, is_complex

ARGUMENTS = ("alpha", "A", "B", "beta", "C", "D", "low", "high", *POINTERS)
_FP8, _WIDE = (E4M3, E5M2), (F32, F16, BF16)
_ONLY_DEFAULT = (
    "transc",
    "fill_mode",
    "d_out_scale_pointer",
    *(f"{x}_scale_mode" for x in ("c", "d", "d_out", "epilogue_aux")),
)
_E8M0 = np.dtype(jnp.float8_e8m0fnu)


def matmul_arguments(matmul: Matmul, *matrices_and_factors: Any) -> tuple[Any, ...]:
    """The values of `ARGUMENTS`, given the first six."""
    bounds = matmul.epilogue_act_arg0_ext, matmul.epilogue_act_arg1_ext
    return (*matrices_and_factors, *bounds, *(getattr(matmul, name) for name in POINTERS))


def plan_matmul(problem: Problem, vendor: str, reads_c: bool = True) -> Plan:
    matmul = problem.matmul
    pointers = {name: getattr(matmul, name) for name in POINTERS}
    dtypes: dict[str, Any] = {
        n: getattr(x, "dtype", BYTE) for n, x in pointers.items() if x is not None
    }
    matmul = matmul._replace(**dtypes, epilogue_act_arg0_ext=0.0, epilogue_act_arg1_ext=0.0)
    return _plan(problem._replace(matmul=matmul), vendor, reads_c)


@functools.lru_cache(maxsize=1024)
def _plan(problem: Problem, vendor: str, reads_c: bool) -> Plan:
    if vendor == "aclblas":
        problem = problem._replace(matmul=_with_aclblas_scales(problem))
    _check_types(problem, vendor)
    return _Planner(problem, vendor).plan(reads_c)


def _with_aclblas_scales(problem: Problem) -> Matmul:
    """Narrow operands are MX there, unless their scale is one float32."""
    modes: dict[str, Any] = {}
    for key, layout in (("a", problem.A), ("b", problem.B)):
        is_scalar = str(getattr(problem.matmul, f"{key}_scale_pointer")) == "float32"
        is_mx = layout.type == FP4 or (layout.type in _FP8 and not is_scalar)
        modes[f"{key}_scale_mode"] = PAIRED_UE8M0 if is_mx else "SCALAR_32F"
    return problem.matmul._replace(**modes)


def _check_types(problem: Problem, vendor: str) -> None:
    matmul = problem.matmul
    a, b, c, d = (layout.type for layout in problem[1:])
    key = matmul.compute_type, str(matmul.scale_type), str(a), str(b)
    inputs: tuple[Any, ...]
    outputs: tuple[Any, ...]
    if key[:2] == ("32F", "float32") and (a == b == FP4 or (a in _FP8 and b in _FP8)):
        is_refused = vendor == "cublas" and a == b == E5M2
        inputs, outputs = ((), ()) if is_refused else (_WIDE, _WIDE + _FP8)
    elif key[0].startswith("32I") and key[1:] == ("float32", "int8", "int8"):
        inputs = outputs = (INT8,)
    else:
        rows = [
            x for x in GEMM_EX if key == (x["compute"], *(str(x[n]) for n in ("factor", *"*B")))
        ]
        inputs = outputs = tuple(row["C"] for row in rows)
        if F32 in outputs:
            inputs = outputs = _WIDE
    if not outputs:
        found = f"compute type {key[0]} and scale type {key[1]}"
        raise unsupported("Adesc", f"has type {a} and Bdesc {b}, which do not go with {found}")
    for name, dtype, allowed in (("Cdesc", c, inputs), ("Ddesc", d, outputs)):
        if dtype not in allowed:
            choices = ", ".join(dict.fromkeys(map(str, allowed)))
            raise unsupported(name, f"has type {dtype}, but with {a} it must be one of {choices}")


class _Planner:
    def __init__(self, problem: Problem, vendor: str) -> None:
        self.problem, self.matmul, self.vendor = problem, problem.matmul, vendor
        self.epilogue, self.count = Epilogue.named(self.matmul.epilogue), problem.D.batch_count
        self.m, self.k = problem.A.shape(self.matmul.transa)
        self.n = problem.D.cols
        self.operands: list[Operand] = []

    def plan(self, reads_c: bool) -> Plan:
        problem = self.problem
        self._check_shapes()
        self._check_settings()
        reads_c &= not self.matmul.pointer_mode.endswith("BETA_ZERO")
        self._add_factors(reads_c)
        for name in "ABCD" if reads_c else "ABD":
            options: Any = {"C": {"unread_if_zero": "beta"}, "D": {"writes": True}}.get(name, {})
            layout = getattr(problem, name)
            self.operands.append(layout.operand(name, ARGUMENTS.index(name), self.count, **options))
        self._add_scales()
        self._add_bias()
        self._add_auxiliary()
        layouts = (layout.without_strides() for layout in problem[1:])
        settings = (("problem", Problem(self.matmul, *layouts)),)
        results = tuple((x.name, x.window.dtype) for x in self.operands if x.writes)
        operands = sorted(self.operands, key=lambda x: not x.is_scalar)
        is_empty = 0 in (self.m, self.n, self.count)
        return Plan(() if is_empty else tuple(operands), Program(compute, settings, results))

    def _add(self, name: str, window: Window, **options: Any) -> None:
        options.setdefault("reads", not options.get("writes"))
        self.operands.append(Operand(name, ARGUMENTS.index(name), window, **options))

    def _batched(self, window: Window, stride: int, writes: bool = False) -> Window:
        return window.batched(self.count if stride or writes else 1, stride)

    def _check_shapes(self) -> None:
        problem = self.problem
        for name, trans, shape in (
            ("B", self.matmul.transb, (self.k, self.n)),
            ("C", "N", (self.m, self.n)),
            ("D", "N", (self.m, self.n)),
        ):
            if (found := getattr(problem, name).shape(trans)) != shape:
                raise invalid(f"{name}desc", f"gives op({name}) the shape {found}, not {shape}")

    def _check_settings(self) -> None:
        matmul, d = self.matmul, self.problem.D
        for name in _ONLY_DEFAULT:
            if str(getattr(matmul, name)) != str(Matmul._field_defaults[name]):
                raise unsupported(name, "can only have its default value")
        if matmul.epilogue == "DEFAULT":
            return
        if d.by_rows and self.vendor == "cublas":
            raise unsupported("epilogue", f"{matmul.epilogue} needs a D that is not row-major")
        is_plain = matmul.epilogue in ("RELU", "BIAS", "RELU_BIAS")
        if is_complex(d.type) or (d.type == INT32 and not is_plain):
            raise unsupported("epilogue", f"{matmul.epilogue} cannot give {d.type}")
        if self.epilogue.summed in ("A", "B") and self.problem.A.type.itemsize == 1:
            raise unsupported("epilogue", f"{matmul.epilogue} cannot sum {self.problem.A.type}")

    def _add_factors(self, reads_c: bool) -> None:
        matmul, dtype = self.matmul, self.matmul.scale_type
        vector = Window(dtype, (self.m,), (1,))
        if "VECTOR" in matmul.pointer_mode:
            self._add("alpha", self._batched(vector, matmul.alpha_vector_batch_stride))
        else:
            self._add("alpha", Window(dtype), is_scalar=True)
        if reads_c and matmul.pointer_mode == "DEVICE_VECTOR":
            self._add("beta", self._batched(vector, 0))
        elif reads_c:
            self._add("beta", Window(dtype), is_scalar=True)
        if self.epilogue.activation == "clamp":
            for bound in ("low", "high"):
                self._add(bound, Window(F32), is_scalar=True)

    def _add_scales(self) -> None:
        matmul = self.matmul
        given = [name for name in POINTERS[2:] if getattr(matmul, name) is not None]
        if given and matmul.scale_type != F32:
            raise invalid(given[0], f"needs scale type float32, not {matmul.scale_type}")
        for name, free in (("A", self.m), ("B", self.n)):
            self._add_operand_scales(name, getattr(self.problem, name), free)
        for name in ("c_scale_pointer", "d_scale_pointer"):
            if name in given:
                self._add(name, Window(F32), is_scalar=True)
        if "amax_d_pointer" in given:
            self._add("amax_d_pointer", Window(F32), writes=True)

    def _add_operand_scales(self, name: str, layout: Layout, free: int) -> None:
        key = name.lower()
        pointer, setting = f"{key}_scale_pointer", f"{key}_scale_mode"
        mode, held = getattr(self.matmul, setting), getattr(self.matmul, pointer)
        if mode not in ("SCALAR_32F", "OUTER_VEC_32F", *BLOCKS):
            raise unsupported(setting, f"cannot be {mode}")
        takes = (FP4,) if mode == "VEC16_UE4M3" else (FP4, *_FP8)
        if (mode in BLOCKS and layout.type not in takes) or (
            layout.type == FP4 and mode not in BLOCKS
        ):
            raise unsupported(setting, f"{mode} does not go with {layout.type}")
        if mode == "SCALAR_32F":
            if held is not None:
                self._add(pointer, Window(F32), is_scalar=True)
            return
        dtype: np.dtype = F32
        shape = [free]
        if mode in BLOCKS:
            blocks, own = -(-self.k // BLOCKS[mode]), E4M3 if mode == "VEC16_UE4M3" else _E8M0
            dtype = own if held is not None and held == own else BYTE
            shape = [512 * -(-free // 128) * -(-blocks // 4)]
        if mode == PAIRED_UE8M0:
            if self.k % 32 and free:
                raise invalid(
                    f"{name}desc", f"must give a K that is a multiple of 32, got {self.k}"
                )
            is_along_lines = k_axis(layout, getattr(self.matmul, f"trans{key}"), name) == -1
            shape = [*(free, -(-blocks // 2))[:: 1 if is_along_lines else -1], 2]
        # The scales of a batch follow one another.
        shape = [layout.batch_count, *shape]
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        self._add(pointer, Window(dtype, tuple(shape), strides))

    def _side_type(self, setting: str, pointer: str) -> np.dtype:
        """A pointer knows its type, so the vendors' rules for a default are not needed."""
        choices = (
            getattr(self.matmul, setting),
            getattr(self.matmul, pointer),
            self.problem.D.type,
        )
        dtype = next(x for x in choices if x is not None)
        allowed = (*_WIDE, self.matmul.scale_type, self.problem.D.type)
        if dtype not in allowed:
            raise unsupported(setting, f"cannot be {dtype} where D is {self.problem.D.type}")
        return dtype

    def _add_bias(self) -> None:
        writes = self.epilogue.summed is not None
        if self.epilogue.adds_bias or writes:
            length = self.n if self.epilogue.summed == "B" else self.m
            vector = Window(self._side_type("bias_data_type", "bias_pointer"), (length,), (1,))
            window = self._batched(vector, self.matmul.bias_batch_stride, writes)
            self._add("bias_pointer", window, writes=writes)

    def _add_auxiliary(self) -> None:
        matmul, name = self.matmul, "epilogue_aux_pointer"
        writes, is_mask = not self.epilogue.is_gradient, self.epilogue.activation == "relu"
        for extra, options in (("scale", {"is_scalar": True}), ("amax", {"writes": True})):
            if getattr(matmul, pointer := f"epilogue_aux_{extra}_pointer") is not None:
                if not (self.epilogue.has_aux and writes) or is_mask:
                    raise unsupported(pointer, f"does not go with epilogue {matmul.epilogue}")
                self._add(pointer, Window(F32), **options)
        if not self.epilogue.has_aux:
            return
        lines, length = (self.m, self.n) if self.problem.D.by_rows else (self.n, self.m)
        ld, stride = matmul.epilogue_aux_ld, matmul.epilogue_aux_batch_stride
        if ld < length:
            raise invalid("epilogue_aux_ld", f"must be at least {length}, got {ld}")
        if is_mask:
            for setting in ("epilogue_aux_ld", "epilogue_aux_batch_stride"):
                if (bits := getattr(matmul, setting)) % 8:
                    raise invalid(setting, f"counts bits, and must be a multiple of 8, got {bits}")
            window, stride = Window(BYTE, (lines, -(-length // 8)), (ld // 8, 1)), stride // 8
        else:
            dtype = self._side_type("epilogue_aux_data_type", name)
            self.matmul = matmul._replace(epilogue_aux_data_type=dtype)
            window = Window(dtype, (lines, length), (ld, 1))
        window = self._batched(window, stride, writes)
        self._add(name, window, reads=is_mask or not writes, writes=writes)
