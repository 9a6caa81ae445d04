"""A GGUF's RoPE, as transformers' `rope_parameters`."""

import math
from typing import Any

import numpy as np

from mtp.checkpoint.gguf.architectures import ROPE_FACTORS
from mtp.checkpoint.gguf.file import GgufFile
from mtp.checkpoint.gguf.tensors import read_floats

_YARN_OPTIONS = {
    "attention_factor": (".rope.scaling.yarn_attn_factor", float),
    "beta_fast": (".rope.scaling.yarn_beta_fast", float),
    "beta_slow": (".rope.scaling.yarn_beta_slow", float),
    "truncate": (".rope.scaling.yarn_truncate", bool),
}
# Settings that transformers lacks, and the values at which they do nothing.
_NEUTRAL = {"attn_factor": 1.0, "yarn_ext_factor": 1.0, "yarn_log_multiplier": 0.0, "alpha": 0.0}
_LLAMA3_CONTEXT = 8192


def rope_parameters(
    file: GgufFile, head_dim: int, context: int, may_be_partial: bool
) -> dict[str, Any]:
    rotated = file.get(".rope.dimension_count", int, head_dim)
    # transformers multiplies the share by the head's size, and rounds down.
    is_share = 0 < rotated == int(rotated / head_dim * head_dim) < head_dim and rotated % 2 == 0
    if rotated != head_dim and not (may_be_partial and is_share):
        raise file.unsupported(f"its RoPE rotates {rotated} of a head's {head_dim} dimensions")
    for name, neutral in _NEUTRAL.items():
        if file.get(f".rope.scaling.{name}", float, neutral) != neutral:
            raise file.unsupported(f"transformers has nothing like its rope.scaling.{name}")
    if not 1 < (theta := file.get(".rope.freq_base", float, 10000.0)) < math.inf:
        raise file.invalid(f"its rope.freq_base is {theta}")
    scaling = _named_scaling(file, context)
    if ROPE_FACTORS in file.tensors:
        if scaling:
            raise file.unsupported(f"it has both {ROPE_FACTORS} and {scaling['rope_type']} scaling")
        scaling = _llama3_scaling(file, theta, rotated, context)
    # The sections of `rope.dimension_sections` differ only over images.
    if may_be_partial:
        scaling["partial_rotary_factor"] = rotated / head_dim
    return {"rope_type": "default", "rope_theta": theta} | scaling


def _named_scaling(file: GgufFile, context: int) -> dict[str, Any]:
    kind = file.get(".rope.scaling.type", str, "linear")
    factor = file.get(".rope.scaling.factor", float, file.get(".rope.scale_linear", float, 0.0))
    if kind not in ("none", "linear", "yarn"):
        raise file.unsupported(
            f"its RoPE scaling is {kind!r}, and only linear and yarn can be read"
        )
    if kind == "none" or factor == 0:
        return {}
    scaling = {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        original = file.get(".rope.scaling.original_context_length", int, context)
        scaling["original_max_position_embeddings"] = original
        for name, (key, value_type) in _YARN_OPTIONS.items():
            if file.has(key):
                scaling[name] = file.get(key, value_type)
    return scaling


def _llama3_scaling(file: GgufFile, theta: float, head_dim: int, context: int) -> dict[str, Any]:
    """Recover the settings from what the file keeps: the divisor of each frequency.

    A frequency keeps a share of itself that rises from `1 / factor` to 1, along a straight line in
    the turns that it makes over the original context. The steepest step lies on that line.
    """
    stored = file.tensors[ROPE_FACTORS]
    if stored.shape != (head_dim // 2,):
        raise file.invalid(f"{ROPE_FACTORS} is {list(stored.shape)}, not [{head_dim // 2}]")
    divisors = read_floats(stored).double().numpy()
    if (divisors == 1).all():
        return {}
    other = file.unsupported(f"its {ROPE_FACTORS} is not Llama 3's scaling")
    if divisors.min() < 1 or divisors[0] >= divisors[-1]:
        raise other
    original = min(_LLAMA3_CONTEXT, context // 2)  # Any would do: the two bounds scale with it.
    turns = original / (2 * math.pi) * theta ** -(np.arange(0, head_dim, 2) / head_dim)
    factor, shares = float(divisors[-1]), 1 / divisors
    slopes = np.diff(shares) / np.diff(turns)
    at = slopes.argmax()
    low, high = (_tidy(turns[at] + (end - shares[at]) / slopes[at]) for end in (1 / factor, 1))
    if not np.allclose(np.interp(turns, (low, high), (1 / factor, 1)), shares, rtol=1e-4, atol=0):
        raise other
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": low,
        "high_freq_factor": high,
        "original_max_position_embeddings": original,
    }


def _tidy(number: float) -> float:
    """Remove the noise of fp32 from what was a round number."""
    near = round(float(number), 2)
    return near if math.isclose(near, number, rel_tol=1e-5) else float(number)
