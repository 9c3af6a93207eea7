"""The C functions that make and set up a handle, and that copy between host and device."""

from typing import Any

from jblas.handle.buffer import Buffer, Pointer
from jblas.handle.errors import invalid
from jblas.handle.handle import Handle
from jblas.handle.parameters import integer
from jblas.handle.stream import Stream
from jblas.handle.vendors.vendor import Calls, plain

# Those of the interfaces that are followed: cuBLAS 13.11.0 and ops-blas 1.0.0.
VERSIONS = {"cublas": (13, 11, 0), "aclblas": (1, 0, 0)}
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
_DESCRIPTIONS = {
    "SUCCESS": "the call succeeded",
    "NOT_INITIALIZED": "the handle is missing or has been destroyed",
    "ALLOC_FAILED": "the device has too little memory",
    "INVALID_VALUE": "an argument has a value that is not allowed",
    "EXECUTION_FAILED": "the device failed to run the call",
    "NOT_SUPPORTED": "this combination of arguments is not supported",
}


def workspace_bytes(workspace: Any, size: Any) -> int:
    """Checks a workspace. Kernels never touch it: only its size matters."""
    size, available = integer("workspace_size", size), getattr(workspace, "nbytes", 0)
    if size < 0 or (workspace is not None and size > available):
        raise invalid(
            "workspace_size", f"must be from 0 to the {available} bytes there, got {size}"
        )
    return size


class Common(Calls):
    """What the Lt interfaces have too."""

    def create(self) -> Handle:
        return Handle()

    def destroy(self, handle: Handle) -> None:
        self._handle(handle).destroy()

    def _handle(self, handle: Any) -> Handle:
        return self._vendor.handle(handle)

    def _version(self) -> int:
        major, minor, patch = VERSIONS[self._vendor.name]
        return 10000 * major + 100 * minor + patch

    def get_property(self, type: int) -> int:
        name = self._vendor["property"].meaning("type", type)
        return VERSIONS[self._vendor.name][["MAJOR", "MINOR", "PATCH"].index(name[:5])]

    @plain
    def get_status_name(self, status: int) -> str:
        names = self._vendor["status"].constants
        return next((name for name, number in names.items() if number == status), "<unknown>")

    @plain
    def get_status_string(self, status: int) -> str:
        """For a status that a call returned, this is its whole message."""
        name = self._vendor["status"].meanings.get(status, "<unknown>")
        return getattr(status, "message", "") or _DESCRIPTIONS.get(name, name)


class Helpers(Common):
    def get_version(self, handle: Handle | None = None) -> int:
        return self._version()

    def set_stream(self, handle: Handle, stream: Stream | None) -> None:
        self._handle(handle).set_stream(stream_or_none(stream))

    def get_stream(self, handle: Handle) -> Stream:
        return self._handle(handle).get_stream()

    def set_workspace(self, handle: Handle, workspace: Pointer | None, workspace_size: int) -> None:
        handle, size = self._handle(handle), workspace_bytes(workspace, workspace_size)
        if self._vendor.name == "aclblas":
            if workspace is None or size == 0:
                argument = "workspace" if workspace is None else "workspace_size"
                raise invalid(argument, "must not be None or 0")
            size = max(size, handle.get_workspace() or 0)
        handle.set_workspace(size)

    def set_math_mode(self, handle: Handle, mode: int) -> None:
        # Sums are always in the compute type or wider, which is what that flag asks for.
        plain_mode = integer("mode", mode) & ~_DISALLOW_REDUCED_PRECISION_REDUCTION
        self._handle(handle).set_math_mode(self._vendor["math"].meaning("mode", plain_mode))
        handle.modes["math_flags"] = mode - plain_mode

    def get_math_mode(self, handle: Handle) -> int:
        mode = self._vendor["math"].number(self._handle(handle).get_math_mode())
        return mode | handle.modes.get("math_flags", 0)

    def _set_mode(self, handle: Handle, kind: str, mode: int) -> None:
        self._vendor[kind].meaning("mode", mode)
        self._handle(handle).modes[kind] = mode

    def set_pointer_mode(self, handle: Handle, mode: int) -> None:
        """In either mode, a scalar may be a number or a pointer to host or device memory."""
        self._set_mode(handle, "handle_pointer_mode", mode)

    def get_pointer_mode(self, handle: Handle) -> int:
        return self._handle(handle).modes.get("handle_pointer_mode", 0)

    def set_atomics_mode(self, handle: Handle, mode: int) -> None:
        """In either mode, results are the same on every run."""
        self._set_mode(handle, "atomics", mode)

    def get_atomics_mode(self, handle: Handle) -> int:
        return self._handle(handle).modes.get("atomics", 0)

    def set_vector(
        self,
        n: int,
        elem_size: int,
        x: Pointer,
        incx: int,
        y: Pointer,
        incy: int,
        stream: Any = None,
    ) -> None:
        _copier(elem_size, x, y, stream).set_vector(n, x, incx, y, incy)

    def set_matrix(
        self,
        rows: int,
        cols: int,
        elem_size: int,
        A: Pointer,
        lda: int,
        B: Pointer,
        ldb: int,
        stream: Any = None,
    ) -> None:
        _copier(elem_size, A, B, stream).set_matrix(rows, cols, A, lda, B, ldb)

    get_vector = set_vector_async = get_vector_async = set_vector
    get_matrix = set_matrix_async = get_matrix_async = set_matrix


def stream_or_none(stream: Any) -> Stream | None:
    """In C, the default stream is 0."""
    if not isinstance(stream, Stream | None) and not (isinstance(stream, int) and stream == 0):
        raise invalid("stream", f"must be a Stream, None or 0, got {stream!r}")
    return stream if isinstance(stream, Stream) else None


def _copier(elem_size: int, source: Any, target: Any, stream: Any) -> Handle:
    """A handle on the stream, or else on the device where the buffer already is."""
    if (dtype := getattr(target, "dtype", None)) is not None and dtype.itemsize != elem_size:
        raise invalid("elem_size", f"must be {dtype.itemsize} for {dtype}, got {elem_size!r}")
    device = next((x.device for x in (target, source) if isinstance(x, Buffer)), None)
    return Handle(stream_or_none(stream) or Stream(device))
