"""How a call fails."""

import enum


class Status(enum.Enum):
    """The vendors' statuses. `jblas.cublas` and `jblas.aclblas` have their integers."""

    SUCCESS = enum.auto()
    NOT_INITIALIZED = enum.auto()
    ALLOC_FAILED = enum.auto()
    INVALID_VALUE = enum.auto()
    EXECUTION_FAILED = enum.auto()
    NOT_SUPPORTED = enum.auto()
    HANDLE_IS_NULLPTR = enum.auto()


class BlasError(Exception):
    """A call that was refused, and so wrote nothing.

    Attributes:
      status: the vendors' name for the failure.
      argument: the name of the argument at fault, or None if it is the call as a whole.
      routine: the name of the call.
    """

    def __init__(self, status: Status, argument: str | None, problem: str) -> None:
        super().__init__(status, argument, problem)
        self.status, self.argument, self._problem = status, argument, problem
        self.routine: str | None = None

    def __str__(self) -> str:
        words = [self.routine and f"{self.routine}:", self.argument, self._problem]
        return f"{' '.join(filter(None, words))} ({self.status.name})"


def invalid(argument: str, problem: str) -> BlasError:
    return BlasError(Status.INVALID_VALUE, argument, problem)


def unsupported(argument: str | None, problem: str) -> BlasError:
    return BlasError(Status.NOT_SUPPORTED, argument, problem)
