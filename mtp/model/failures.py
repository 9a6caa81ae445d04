"""A short message for each way in which loading through transformers can fail."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from mtp.checkpoint.schemes import head_tensors
from mtp.errors import first_line

# In place of messages that are long, or point to a report that a command doesn't show.
_CAUSES = {
    "trust_remote_code": "it needs its own Python code; read that, and then pass "
    "--trust-remote-code, or trust_remote_code=True in Python",
    "ignore_mismatched_sizes": "its tensors have other shapes than the config gives; if the "
    "vocabulary was resized, correct vocab_size in config.json",
    "instantiate the backend tokenizer": "it has no tokenizer.json; copy the model's tokenizer "
    "files there, or install sentencepiece or tiktoken if they need that",
}


def require(feature: str, extra: str, *packages: str) -> None:
    if missing := [name for name in packages if find_spec(name) is None]:
        raise ValueError(
            f"{feature} needs {' and '.join(missing)}; install fused-mtp with its `{extra}` extra"
        )


@contextmanager
def explained(name: str, kind: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A damaged file, or a model's own code, can raise anything.
        cause = first_line(error)
        if not isinstance(error, ImportError | OSError | RuntimeError | ValueError):
            cause = f"{type(error).__name__}: {cause}"
        cause = next((ours for sign, ours in _CAUSES.items() if sign in str(error)), cause)
        raise ValueError(f"can't load {name} as {kind}: {cause}") from error


def refuse_missing(source: str, keys: Collection[str]) -> None:
    if missing := sorted(set(keys) - head_tensors(keys).keys()):
        raise ValueError(
            f"{source} lacks {len(missing)} of the model's tensors, such as "
            f"{missing[0]!r}, which would be left random; save the model with save_pretrained"
        )
