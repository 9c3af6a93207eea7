"""The settings of a handle."""

from jblas.handle.errors import BlasError, Status, invalid
from jblas.handle.parameters import integer
from jblas.handle.stream import Stream
from jblas.primitives.settings import NO_LIMITS, Limits

# Each math mode, with the precision that it permits. f16 has as many bits of mantissa as TF32.
MATH_MODES = {
    "DEFAULT_MATH": "full",
    "TENSOR_OP_MATH": "tf32",
    "PEDANTIC_MATH": "full",
    "TF32_TENSOR_OP_MATH": "tf32",
    "FP32_EMULATED_BF16X9_MATH": "full",
    "FP64_EMULATED_FIXEDPOINT_MATH": "full",
}
_SHORT_NAMES = {name.removesuffix("_MATH"): name for name in MATH_MODES}
_SHORT_NAMES["TF32"] = "TF32_TENSOR_OP_MATH"


class State:
    """What a `Handle` remembers from one call to the next."""

    def __init__(self, stream: Stream | None = None) -> None:
        self._is_destroyed = False
        self._math_mode, self.precision = "DEFAULT_MATH", "full"
        # Settings that a vendor's C functions keep, and that change no result.
        self.modes: dict[str, int] = {}
        self.set_stream(stream)

    def destroy(self) -> None:
        """Waits for the handle's calls and ends it. Its buffers stay valid."""
        self.check_alive()
        self._is_destroyed = True
        self.stream.synchronize()

    def check_alive(self) -> None:
        """Raises `BlasError` if the handle has been destroyed."""
        if self._is_destroyed:
            raise BlasError(Status.NOT_INITIALIZED, "handle", "has been destroyed")

    def set_stream(self, stream: Stream | None) -> None:
        """Runs later calls on the stream's device, or for None on JAX's default device.

        As in cuBLAS, this also drops the workspace.
        """
        self.check_alive()
        if not isinstance(stream, Stream | None):
            raise invalid("stream", f"must be a Stream or None, got {type(stream).__name__}")
        self.stream, self.limits = stream or Stream(), NO_LIMITS

    def get_stream(self) -> Stream:
        """Returns the stream on which calls run."""
        self.check_alive()
        return self.stream

    def set_math_mode(self, mode: str) -> None:
        """Sets the precision of level 3, by cuBLAS's name for a mode.

        "TF32_TENSOR_OP_MATH" (or "TF32") and "TENSOR_OP_MATH" permit TF32 products. The others,
        like "DEFAULT_MATH", keep the full accuracy of the type.
        """
        self.check_alive()
        name = _SHORT_NAMES.get(str(mode).upper(), str(mode).upper())
        if name not in MATH_MODES:
            raise invalid("mode", f"must be one of {', '.join(MATH_MODES)}, got {mode!r}")
        self._math_mode, self.precision = name, MATH_MODES[name]

    def get_math_mode(self) -> str:
        """Returns cuBLAS's name for the mode, less its prefix."""
        self.check_alive()
        return self._math_mode

    def set_workspace(self, nbytes: int | None) -> None:
        """Passes over any kernel that needs more scratch memory than this. None lifts the cap."""
        self.check_alive()
        if nbytes is not None and (nbytes := integer("nbytes", nbytes)) < 0:
            raise invalid("nbytes", f"must not be negative, got {nbytes}")
        self.limits = Limits(workspace=nbytes)

    def get_workspace(self) -> int | None:
        """Returns the cap on scratch memory in bytes, or None."""
        self.check_alive()
        return self.limits.workspace
