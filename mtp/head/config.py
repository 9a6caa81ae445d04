"""What a head computes, and how that is written in a head folder's `config.json`."""

import math
from collections.abc import Mapping
from dataclasses import MISSING, asdict, dataclass, field, fields, replace
from typing import Any

from torch import Tensor

FORMAT_VERSION = 1
MODEL_TYPE = "fused_mtp"

CONVENTIONS: Mapping[str, Mapping[str, Any]] = {
    "ernie": {"rope_interleaved": True, "final_norm": True, "zero_first_embedding": False},
    "vllm-legacy": {"rope_interleaved": False, "final_norm": False, "zero_first_embedding": True},
}
# Their frequencies don't depend on the text's length, so cached keys stay valid.
_ROPE_FACTORS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor",),
}
STATIC_ROPE_TYPES = tuple(_ROPE_FACTORS)

# Far above any real model's, so that a damaged config fails at once and not by filling memory.
SIZE_LIMITS = {
    "vocab_size": 2**24,
    "hidden_size": 2**17,
    "intermediate_size": 2**20,
    "num_attention_heads": 2**12,
    "num_key_value_heads": 2**12,
    "head_dim": 2**12,
    "max_position_embeddings": 2**30,
    "num_nextn_predict_layers": 2**6,
}
_FLAGS = ("qkv_bias", "rope_interleaved", "final_norm", "zero_first_embedding", "draft_int8")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < math.inf


@dataclass(frozen=True, kw_only=True)
class HeadConfig:
    """A head's shape and arithmetic. The defaults are those of ERNIE as it was trained."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    num_nextn_predict_layers: int = 1
    max_position_embeddings: int = 131072
    rms_norm_eps: float = 1e-5
    qkv_bias: bool = False
    rope_parameters: dict[str, Any] = field(
        default_factory=lambda: {"rope_type": "default", "rope_theta": 500000.0}
    )

    rope_interleaved: bool = True
    final_norm: bool = True
    zero_first_embedding: bool = False

    # As the base applies them to its own embeddings and logits.
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None

    # The base that the head was made for: its name, and a few values of its embeddings.
    base_model: str = ""
    base_fingerprint: list[float] = field(default_factory=list)

    draft_int8: bool = False

    def __post_init__(self) -> None:
        self._check_values()
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError(
                f"num_attention_heads ({self.num_attention_heads}) must be a multiple of "
                f"num_key_value_heads ({self.num_key_value_heads})"
            )
        if self.head_dim % 2:
            raise ValueError(f"head_dim must be even for RoPE, got {self.head_dim}")
        rope = self.rope_parameters
        if (
            not isinstance(rope, Mapping)
            or rope.get("rope_type") not in STATIC_ROPE_TYPES
            or not (_is_number(rope.get("rope_theta")) and rope["rope_theta"] > 0)
            or rope.get("partial_rotary_factor", 1.0) != 1.0
        ):
            raise ValueError(
                f"rope_parameters {rope} aren't supported: give a rope_theta and a rope_type out "
                f"of {', '.join(STATIC_ROPE_TYPES)}, over the whole head"
            )
        if missing := [key for key in _ROPE_FACTORS[rope["rope_type"]] if key not in rope]:
            raise ValueError(f"rope_parameters {rope} lack {' and '.join(missing)}")

    def _check_values(self) -> None:
        def require(name: str, is_right: bool, expected: str) -> None:
            if not is_right:
                raise ValueError(f"{name} must be {expected}, got {getattr(self, name)!r}")

        for name, limit in SIZE_LIMITS.items():
            size = getattr(self, name)
            require(name, type(size) is int and size > 0, "a positive integer")
            require(name, size <= limit, f"within the limit of {limit}")
        for name in _FLAGS:
            require(name, isinstance(getattr(self, name), bool), "true or false")
        for name in ("rms_norm_eps", "embedding_scale", "logit_scale", "logit_cap"):
            value = getattr(self, name)
            is_off = name == "logit_cap" and value is None
            require(name, is_off or (_is_number(value) and value > 0), "a positive number")
        require("base_model", isinstance(self.base_model, str), "a string")
        sample = self.base_fingerprint
        is_sample = isinstance(sample, list) and all(map(_is_number, sample))
        require("base_fingerprint", is_sample, "a list of numbers")

    @property
    def qkv_sizes(self) -> tuple[int, int, int]:
        keys = self.num_key_value_heads * self.head_dim
        return self.num_attention_heads * self.head_dim, keys, keys

    def scale_embeddings(self, embeds: Tensor) -> Tensor:
        return embeds if self.embedding_scale == 1 else embeds * self.embedding_scale

    def scale_logits(self, products: Tensor) -> Tensor:
        """Turn products with the output matrix into logits, as the base does."""
        logits = products if self.logit_scale == 1 else products * self.logit_scale
        cap = self.logit_cap
        return logits if cap is None else cap * (logits / cap).tanh()

    def with_convention(self, convention: str | None) -> "HeadConfig":
        """Return this config under a named convention; `None` changes nothing."""
        if convention is None:
            return self
        if convention not in CONVENTIONS:
            raise ValueError(
                f"unknown convention {convention!r}; choose from {', '.join(CONVENTIONS)}"
            )
        return replace(self, **CONVENTIONS[convention])

    def to_dict(self) -> dict[str, Any]:
        """Return the contents of `config.json`."""
        return {
            "format_version": FORMAT_VERSION,
            "model_type": MODEL_TYPE,
            "architectures": ["FusedMTP"],
            **asdict(self),
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "HeadConfig":
        """Read the contents of `config.json`."""
        if stored.get("format_version") != FORMAT_VERSION:
            raise ValueError(
                f"the head has format version {stored.get('format_version')!r} and this release "
                f"reads version {FORMAT_VERSION}; upgrade fused-mtp"
            )
        for f in fields(cls):
            if f.default is MISSING and f.default_factory is MISSING and f.name not in stored:
                raise ValueError(f"{f.name} is missing; save the head again")
        return cls(**{f.name: stored[f.name] for f in fields(cls) if f.name in stored})
