"""From a routine's flags, sizes and types to a plan."""

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jblas.handle.errors import invalid, unsupported
from jblas.handle.library import LibraryCall, library_call
from jblas.handle.parameters import FLAGS, SIZES, integer, kind_of
from jblas.handle.plan import Operand, Plan, Program, parameters_of
from jblas.handle.routine import Routine
from jblas.handle.types import (
    BLAS_TYPES,
    COMPLEX_INT8,
    COMPUTE_TYPES,
    Row,
    blas_name,
    compute_type,
    data_type,
    type_of,
)
from jblas.handle.window import Window
from jblas.primitives.dtypes import INT8, INT32, real_dtype

_INTEGER_RESULTS = ("pivots", "info", "info_array")
_PLANS_PER_ROUTINE = 512
_REPORT_SUCCESS = Program(lambda: 0, (), (("info", INT32),))


@functools.cache
def planner_of(routine: Routine) -> Callable[[str, Sequence[Any]], Plan]:
    """Returns a function of `(precision, arguments)` that plans a call, and remembers."""
    kinds = dict(enumerate(map(kind_of, routine.parameters)))
    positions = [i for i, kind in kinds.items() if kind != "operand"]
    names = [routine.parameters[i] for i in positions]
    optional = [name for name, factor in routine.operation.optional if not factor]
    nullable = [(i, name) for i, name in enumerate(routine.parameters) if name in optional]

    def make(precision: str, absent: tuple[str, ...], *settings: Any) -> Plan:
        return _Planner(routine, dict(zip(names, settings, strict=True)), precision, absent).plan()

    cached = functools.lru_cache(_PLANS_PER_ROUTINE, typed=True)(make)

    def plan(precision: str, arguments: Sequence[Any]) -> Plan:
        absent = tuple(name for i, name in nullable if arguments[i] is None) if nullable else ()
        settings = [arguments[i] for i in positions]
        try:
            return cached(precision, absent, *settings)
        except TypeError:
            # An array cannot be hashed, but may still be a size.
            return make(precision, absent, *settings)

    return plan


class _Planner:
    """Checks in the order of the arguments, as BLAS does."""

    def __init__(
        self, routine: Routine, settings: Mapping[str, Any], precision: str, absent: tuple[str, ...]
    ) -> None:
        self.routine, self.operation, self.absent = routine, routine.operation, absent
        self.values = {name: self._checked(name, value) for name, value in settings.items()}
        self.row = self._row()
        allowed = COMPUTE_TYPES[self.values.get("compute_type", "32F")]
        is_pedantic = self.values.get("compute_type", "").endswith("PEDANTIC")
        self.precision = allowed if allowed != "full" or is_pedantic else precision

    def _checked(self, name: str, value: Any) -> Any:
        kind = kind_of(name)
        if kind == "flag":
            if not isinstance(value, str) or value.upper() not in tuple(FLAGS[name]):
                raise invalid(name, f"must be one of {', '.join(FLAGS[name])}, got {value!r}")
            return value.upper()
        if kind == "integer":
            value = integer(name, value)
            if name in SIZES and value < 0 and self.operation.level > 1:
                raise invalid(name, f"must not be negative, got {value}")
            return max(value, 0) if name in SIZES else value
        if kind == "algo":
            return value
        return (compute_type if kind == "compute_type" else data_type)(name, value)

    def _row(self) -> Row:
        rows = self.routine.rows
        given: list[tuple[str, Any]] = []
        for name, value in self.values.items():
            if name.endswith("_type"):
                key = name.removesuffix("_type")
                matching = [row for row in rows if type_of(row, key) == value]
                if not matching:
                    choices = ", ".join(dict.fromkeys(str(type_of(row, key)) for row in rows))
                    context = "".join(f"with {n} {x}, " for n, x in given)
                    raise unsupported(name, f"is {value}, but {context}it must be one of {choices}")
                rows = matching
                given.append((name, value))
        return rows[0]

    def _dtype(self, name: str) -> Any:
        if name in _INTEGER_RESULTS:
            return INT32
        if name == "c" and self.operation.name in ("rot", "rotg"):
            return real_dtype(self.row.get("cs", self.row["*"]))
        key = {"s": "cs", "a": "ab", "b": "ab"}.get(name, name)
        return type_of(self.row, key if key in self.row else name)

    def plan(self) -> Plan:
        routine, operation = self.routine, self.operation
        names = [
            x for x in operation.parameters if kind_of(x) == "operand" and x not in self.absent
        ]
        # A vendor's own form may lack an optional pointer.
        names = [x for x in names if x in routine.parameters or routine.returns]
        dtypes = {name: self._dtype(name) for name in names}
        facts = types.SimpleNamespace(**self.values, dtypes=dtypes)
        if operation.check:
            operation.check(facts)
        shapes = operation.shapes(facts)
        windows = {name: self._window(name, dtypes[name], shapes.get(name, ())) for name in names}
        carried = tuple(
            name
            for name in operation.writes
            if self.values.get(f"inc{name}") == 0 and windows[name].size > 1
        )
        windows |= {name: Window(dtypes[name], (1,), (0,)) for name in carried}
        operands = {
            name: self._operand(name, window, name in carried)
            for name, window in windows.items()
            if name in routine.parameters
        }
        wanted = parameters_of(operation.compute) | ({"n"} if carried else set())
        known = {**self.values, "precision": self.precision, "absent": self.absent}
        known["result_dtype"] = dtypes.get("result")
        program = Program(
            operation.compute,
            tuple((name, value) for name, value in known.items() if name in wanted),
            tuple((name, dtypes[name]) for name in operation.writes if name in dtypes),
            carried,
        )
        if routine.batching and self._is_empty(operands):
            info = tuple(x for x in operands.values() if x.name == "info" and not x.shape)
            return Plan(info, _REPORT_SUCCESS)
        return Plan(
            tuple(sorted(operands.values(), key=lambda x: not x.is_scalar)),
            program,
            operation.writes if routine.returns else (),
            None if carried else self._library_call(operands, dtypes),
        )

    def _is_empty(self, operands: Mapping[str, Operand]) -> bool:
        return any(x.is_empty for x in operands.values() if x.writes and x.name != "info")

    def _window(self, name: str, dtype: Any, shape: Any) -> Window:
        if shape == ():
            return Window(dtype)
        if isinstance(shape, int):
            increment = self.values.get(f"inc{name}", 1)
            if increment == 0 and self.operation.level == 2:
                raise invalid(f"inc{name}", "must not be 0")
            return Window(
                dtype, (shape,), (increment,), max(0, (1 - shape) * increment) * bool(shape)
            )
        rows, columns = shape
        ld_name = "lda_inv" if name == "Ainv" else f"ld{name.lower()}"
        ld = self.values.get(ld_name, max(1, rows))
        if ld < max(1, rows):
            raise invalid(ld_name, f"must be at least {max(1, rows)}, got {ld}")
        if dtype == COMPLEX_INT8:
            return Window(INT8, (columns, rows, 2), (2 * ld, 2, 1))
        return Window(dtype, (columns, rows), (ld, 1))

    def _operand(self, name: str, window: Window, is_carried: bool) -> Operand:
        routine, operation = self.routine, self.operation
        writes = name in operation.writes and not routine.returns
        is_scalar = name in operation.scalars and not writes
        count = None
        if routine.batching == "strided" and not is_scalar:
            entries, stride = self.values["batch_count"], self.values[f"stride_{name.lower()}"]
            scale = 2 if len(window.shape) == 3 else 1
            window = window.batched(
                entries if stride or writes else min(entries, 1), stride * scale
            )
        elif routine.batching and not is_scalar and name not in _INTEGER_RESULTS:
            count = self.values["batch_count"]
        return Operand(
            name,
            routine.parameters.index(name),
            window,
            reads=name in parameters_of(operation.compute) or is_carried,
            writes=writes,
            is_scalar=is_scalar,
            count=count,
            unread_if_zero=dict(operation.optional).get(name),
        )

    def _library_call(
        self, operands: dict[str, Operand], dtypes: Mapping[str, Any]
    ) -> LibraryCall | None:
        operation, dtype = self.operation, self.row["*"]
        parameters = operation.parameters if operation.fortran is None else operation.fortran
        arrays = {name: x for name, x in operands.items() if name != "result"}
        if not parameters or dtype not in BLAS_TYPES.values():
            return None
        if any(x.window.dtype != dtype for x in arrays.values() if not x.is_scalar):
            return None
        if operation.returns and any(x.is_empty for x in arrays.values()):
            return None
        return library_call(
            blas_name(operation.name, {**self.row, **dtypes}),
            operation.name,
            parameters,
            {**self.values, "info": 0},
            arrays,
            None if "result" not in dtypes else _returned_type(operation.name, dtypes["result"]),
            self.values.get("batch_count"),
        )


def _returned_type(operation: str, result: np.dtype) -> np.dtype:
    return INT32 if operation.startswith("i") else result
