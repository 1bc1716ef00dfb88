"""The error that every bad argument raises."""

MISSING_TENSOR = 161001
INVALID_ARGUMENT = 161002


class ArgumentError(ValueError):
    """An argument is missing or invalid. `code` is CANN's number for that kind of fault."""

    def __init__(self, message: str, code: int = INVALID_ARGUMENT) -> None:
        super().__init__(message)
        self.code = code


def invalid(name: str, requirement: str, actual: object) -> ArgumentError:
    return ArgumentError(f"{name} must be {requirement}, but was {actual}")


class BackendUnavailable(RuntimeError):
    """A back end cannot build its kernels on this installation."""
