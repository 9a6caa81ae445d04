"""The errors that callers can catch by name."""


class CheckpointError(ValueError):
    """A head can't be found, read, or fitted to its base. The message gives cause and remedy."""


def first_line(error: BaseException) -> str:
    """Return as much of a library's message as fits into one of ours."""
    return str(error).strip().partition("\n")[0]


def describe_failure(error: BaseException) -> str:
    return f"{type(error).__name__}: {first_line(error)}"
