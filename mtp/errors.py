"""The errors that callers can catch by name."""


class CheckpointError(ValueError):
    """A head can't be found, read, or fitted to its base. The message gives cause and remedy."""
