"""A base in 16 bits, for the commands."""

from mtp.engine.runtime import runtime_for
from mtp.model.loading import Loaded
from mtp.model.narrow import load_if_fused
from mtp.model.spec import ModelSpec


def load_narrow(spec: ModelSpec) -> Loaded | None:
    """The base's own runtime makes the check, so that its first call needn't."""
    return load_if_fused(spec, lambda base: runtime_for(base).obstacle(base) is None)
