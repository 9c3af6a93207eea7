"""The C functions of cuBLASLt and aclblasLt that compute, and that choose algorithms."""

import numbers
from typing import Any, NamedTuple

from jblas.handle.buffer import Pointer
from jblas.handle.calls import run
from jblas.handle.errors import Status, invalid, unsupported
from jblas.handle.handle import Handle
from jblas.handle.lt.descriptors import Matmul, Preference, Transform
from jblas.handle.lt.heuristics import kernel_names, usable_kernels
from jblas.handle.lt.layout import Layout
from jblas.handle.lt.matmul import matmul_arguments, plan_matmul
from jblas.handle.lt.product import Problem
from jblas.handle.lt.transform import plan_transform
from jblas.handle.parameters import integer
from jblas.handle.stream import Stream
from jblas.handle.vendors.helpers import stream_or_none, workspace_bytes
from jblas.handle.vendors.lt_descriptors import (
    DESCRIPTOR_FUNCTIONS,
    Descriptor,
    Descriptors,
    settings_of,
)
from jblas.handle.vendors.vendor import StatusCode, plain
from jblas.primitives.settings import NO_LIMITS, Limits


class Algo(NamedTuple):
    """An algorithm is one of jblas's kernels, under the name that `jblas.explain` gives it."""

    id: int
    kernel: str


class HeuristicResult(NamedTuple):
    algo: Algo
    workspaceSize: int
    state: StatusCode
    wavesCount: float = 1.0


def _is_zero(factor: Any) -> bool:
    return isinstance(factor, numbers.Number) and factor == 0


class Lt(Descriptors):
    def _handle(self, handle: Any) -> Handle:
        return self._vendor.handle(handle, Status.NOT_INITIALIZED)

    def _problem(self, desc: Any, Adesc: Any, Bdesc: Any, Cdesc: Any, Ddesc: Any) -> Problem:
        named = {"Adesc": Adesc, "Bdesc": Bdesc, "Cdesc": Cdesc or Ddesc, "Ddesc": Ddesc}
        layouts = (settings_of(name, layout, Layout) for name, layout in named.items())
        return Problem(settings_of("desc", desc, Matmul), *layouts)

    def matmul(
        self,
        handle: Handle,
        desc: Descriptor,
        alpha: Any,
        A: Any,
        Adesc: Descriptor,
        B: Any,
        Bdesc: Descriptor,
        beta: Any,
        C: Any,
        Cdesc: Descriptor | None,
        D: Any,
        Ddesc: Descriptor,
        algo: Algo | None = None,
        workspace: Pointer | None = None,
        workspace_size: int | None = None,
        stream: Any = None,
    ) -> None:
        """D = epilogue(alpha * op(A) op(B) + beta * C), for m x k op(A) and k x n op(B).

        D may be C, and C may be None if beta is 0.
        """
        handle, problem = self._handle(handle), self._problem(desc, Adesc, Bdesc, Cdesc, Ddesc)
        stream, cap = _stream(handle, stream), None
        if workspace_size is not None:
            cap = workspace_bytes(workspace, workspace_size)
        plan = plan_matmul(problem, self._vendor.name, reads_c=not _is_zero(beta))
        limits = Limits(workspace=cap)
        if algo is not None:
            needed = self._checked(algo, problem, stream).workspaceSize
            if cap is not None and needed > cap:
                raise invalid("workspace_size", f"must be {needed} for {algo.kernel}, got {cap}")
            limits = Limits(kernel=algo.kernel)
        arguments = matmul_arguments(problem.matmul, alpha, A, B, beta, C, D)
        run([(plan, arguments)], stream, limits, is_batch=problem.D.batch_count > 1)

    def matrix_transform(
        self,
        handle: Handle,
        desc: Descriptor,
        alpha: Any,
        A: Any,
        Adesc: Descriptor | None,
        beta: Any,
        B: Any,
        Bdesc: Descriptor | None,
        C: Any,
        Cdesc: Descriptor,
        stream: Any = None,
    ) -> None:
        """C = alpha * op(A) + beta * op(B), all m x n. An input whose factor is 0 may be None."""
        handle, c = self._handle(handle), settings_of("Cdesc", Cdesc, Layout)
        a, b = (
            None if _is_zero(factor) else settings_of(name, layout, Layout)
            for factor, name, layout in ((alpha, "Adesc", Adesc), (beta, "Bdesc", Bdesc))
        )
        plans = [
            (plan_transform(settings_of("desc", desc, Transform), a, b, c), (alpha, A, beta, B, C))
        ]
        run(plans, _stream(handle, stream), NO_LIMITS, is_batch=c.batch_count > 1)

    def _results(self, problem: Problem, stream: Stream) -> list[HeuristicResult]:
        names, plan = kernel_names(stream.device), plan_matmul(problem, self._vendor.name)
        try:
            usable = usable_kernels(plan, stream.device)
        except NotImplementedError as error:
            raise unsupported(None, str(error)) from error
        return [
            HeuristicResult(Algo(names.index(name), name), needed, self._vendor.success)
            for name, needed in usable.items()
        ]

    def _checked(self, algo: Any, problem: Problem, stream: Stream) -> HeuristicResult:
        if not isinstance(algo, Algo):
            raise invalid("algo", f"must be the algo of a heuristic result, or None, got {algo!r}")
        for result in self._results(problem, stream):
            if result.algo.kernel == algo.kernel:
                return result
        raise unsupported("algo", f"is the kernel {algo.kernel}, which cannot run this matmul")

    def matmul_algo_get_heuristic(
        self,
        handle: Handle,
        desc: Descriptor,
        Adesc: Descriptor,
        Bdesc: Descriptor,
        Cdesc: Descriptor | None,
        Ddesc: Descriptor,
        preference: Descriptor,
        requested_algo_count: int,
    ) -> list[HeuristicResult]:
        """Gives the kernels that fit the preference's workspace, the best first."""
        stream, count = self._handle(handle).stream, _count(requested_algo_count)
        results = self._results(self._problem(desc, Adesc, Bdesc, Cdesc, Ddesc), stream)
        cap = settings_of("preference", preference, Preference).max_workspace_bytes
        return [result for result in results if result.workspaceSize <= cap][:count]

    def matmul_algo_check(
        self,
        handle: Handle,
        desc: Descriptor,
        Adesc: Descriptor,
        Bdesc: Descriptor,
        Cdesc: Descriptor | None,
        Ddesc: Descriptor,
        algo: Algo,
    ) -> HeuristicResult:
        problem = self._problem(desc, Adesc, Bdesc, Cdesc, Ddesc)
        return self._checked(algo, problem, self._handle(handle).stream)

    def matmul_algo_get_ids(
        self,
        handle: Handle,
        compute_type: int,
        scale_type: int,
        Atype: int,
        Btype: int,
        Ctype: int,
        Dtype: int,
        requested_algo_count: int,
    ) -> list[int]:
        """Gives every kernel's id. Whether one can run a matmul depends on more than the types."""
        names = kernel_names(self._handle(handle).stream.device)
        return list(range(len(names)))[: _count(requested_algo_count)]

    def matmul_algo_init(
        self,
        handle: Handle,
        compute_type: int,
        scale_type: int,
        Atype: int,
        Btype: int,
        Ctype: int,
        Dtype: int,
        algo_id: int,
    ) -> Algo:
        names = kernel_names(self._handle(handle).stream.device)
        if not 0 <= integer("algo_id", algo_id) < len(names):
            raise invalid("algo_id", f"must be from 0 to {len(names) - 1}, got {algo_id}")
        return Algo(algo_id, names[algo_id])

    def matmul_algo_config_get_attribute(self, algo: Algo, attr: int, size: int = 0) -> int:
        """A kernel has an id, and 0 for the settings that it chooses itself."""
        if not isinstance(algo, Algo):
            raise invalid("algo", f"must be the algo of a heuristic result, got {algo!r}")
        return algo.id if self._vendor["Algo"].meaning("attr", attr) == "ID" else 0


class CublasLt(Lt):
    @plain
    def get_version(self) -> int:
        return self._version()


class AclblasLt(Lt):
    def get_version(self) -> int:
        return self._version()


def _stream(handle: Handle, stream: Any) -> Stream:
    return stream_or_none(stream) or handle.stream


def _count(requested: Any) -> int:
    if integer("requested_algo_count", requested) <= 0:
        raise invalid("requested_algo_count", f"must be positive, got {requested}")
    return requested


FUNCTIONS = " ".join(
    [
        "create destroy get_version get_property get_status_name get_status_string",
        "matmul matrix_transform matmul_algo_get_heuristic matmul_algo_check",
        "matmul_algo_get_ids matmul_algo_init matmul_algo_config_get_attribute",
        *DESCRIPTOR_FUNCTIONS,
    ]
)
# Both vendors give these the same integers.
ORDERS = "COL ROW COL32 COL4_4R2_8C COL32_2R_4R4"
EPILOGUES = (
    "DEFAULT=1 RELU=2 BIAS=4 RELU_BIAS=6 GELU=32 GELU_BIAS=36 RELU_AUX=130 RELU_AUX_BIAS=134 "
    "DRELU=136 DRELU_BGRAD=152 GELU_AUX=160 GELU_AUX_BIAS=164 DGELU=192 DGELU_BGRAD=208 "
    "BGRADA=256 BGRADB=512"
)
TRANSFORM_ATTRIBUTES = "SCALE_TYPE POINTER_MODE TRANSA TRANSB"
