"""What a head computes, and how that is written in a head folder's `config.json`."""

import math
from collections.abc import Mapping
from dataclasses import MISSING, asdict, dataclass, field, fields, replace
from typing import Any

from torch import Tensor

FORMAT_VERSION = 2
MODEL_TYPE = "fused_mtp"
# The fields that transformers' configs have too, under the same names.
SHARED_FIELDS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
    "rms_norm_eps",
)

_ERNIE = {"rope_interleaved": True, "final_norm": True, "zero_first_embedding": False}
CONVENTIONS: Mapping[str, Mapping[str, Any]] = {
    "ernie": _ERNIE,  # as transformers runs it
    "paddle": _ERNIE
    | {"hidden_before_norm": True},  # as ERNIE's training code, PaddleFormers, does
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
_ROPE_NUMBERS = (
    *("rope_theta", "partial_rotary_factor", "original_max_position_embeddings"),
    *_ROPE_FACTORS["llama3"],
    *("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"),
)
# What format version 2 added. A head that leaves them all unset is written as version 1.
_SECOND_VERSION = (
    "hidden_before_norm",
    "qk_norm",
    "attention_gate",
    "zero_centered_gains",
    "block_config",
)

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


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < math.inf


@dataclass(frozen=True, kw_only=True)
class HeadConfig:
    """A head's shape and arithmetic. The defaults are those of ERNIE in transformers."""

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
    # The held-out share of right drafts at each depth, if `mtp train` measured it.
    acceptance: list[float] = field(default_factory=list)

    # The head was trained on the base's states from before its final norm.
    hidden_before_norm: bool = False
    qk_norm: bool = False  # an RMSNorm of each query and key, before RoPE
    attention_gate: bool = False  # each query's rows are followed by those of a gate on its result
    zero_centered_gains: bool = False  # every norm's gain is stored less one
    # For a block that is transformers' own decoder layer: its `model_type` and further settings.
    block_config: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        self._check_values()
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError(
                f"num_attention_heads ({self.num_attention_heads}) must be a multiple of "
                f"num_key_value_heads ({self.num_key_value_heads})"
            )
        if self.head_dim % 2:
            raise ValueError(f"head_dim must be even for RoPE, got {self.head_dim}")
        self._check_rope()

    def _check_rope(self) -> None:
        rope = self.rope_parameters
        is_known = isinstance(rope, Mapping) and rope.get("rope_type") in STATIC_ROPE_TYPES
        if not is_known or "rope_theta" not in rope:
            raise ValueError(
                f"rope_parameters {rope} aren't supported: give a rope_theta and a rope_type out "
                f"of {', '.join(STATIC_ROPE_TYPES)}"
            )
        factors = _ROPE_FACTORS[rope["rope_type"]]
        if missing := [key for key in factors if key not in rope]:
            raise ValueError(f"rope_parameters {rope} lack {' and '.join(missing)}")
        # YaRN can work its factor out from the lengths.
        needed = ("rope_theta", *(() if rope["rope_type"] == "yarn" else factors))
        for key in (key for key in _ROPE_NUMBERS if key in needed or rope.get(key) is not None):
            value = rope[key]
            if not _is_number(value) or value < 0 or (value == 0 and "mscale" not in key):
                raise ValueError(
                    f"{key} in rope_parameters must be a positive number, got {value!r}"
                )
        if self.rotary_dim % 2 or not 0 < self.rotary_dim <= self.head_dim:
            raise ValueError(
                f"partial_rotary_factor in rope_parameters must leave an even part of head_dim "
                f"({self.head_dim}), got {rope['partial_rotary_factor']}"
            )

    def _check_values(self) -> None:
        def require(name: str, is_right: bool, expected: str) -> None:
            if not is_right:
                raise ValueError(f"{name} must be {expected}, got {getattr(self, name)!r}")

        for name, limit in SIZE_LIMITS.items():
            size = getattr(self, name)
            require(name, type(size) is int and size > 0, "a positive integer")
            require(name, size <= limit, f"within the limit of {limit}")
        for name in (f.name for f in fields(self) if f.type is bool):
            require(name, isinstance(getattr(self, name), bool), "true or false")
        for name in ("rms_norm_eps", "embedding_scale", "logit_scale", "logit_cap"):
            value = getattr(self, name)
            is_off = name == "logit_cap" and value is None
            require(name, is_off or (_is_number(value) and value > 0), "a positive number")
        require("base_model", isinstance(self.base_model, str), "a string")
        for name in ("base_fingerprint", "acceptance"):
            values = getattr(self, name)
            is_list = isinstance(values, list) and all(map(_is_number, values))
            require(name, is_list, "a list of numbers")
        block = self.block_config
        is_block = isinstance(block, dict) and isinstance(block.get("model_type"), str)
        require("block_config", block is None or is_block, "null, or an object with a model_type")

    @property
    def rotary_dim(self) -> int:
        """How many of a query's or a key's first dimensions RoPE turns."""
        return int(self.head_dim * (self.rope_parameters.get("partial_rotary_factor") or 1))

    @property
    def attention_size(self) -> int:
        return self.num_attention_heads * self.head_dim

    @property
    def qkv_sizes(self) -> tuple[int, int, int]:
        """The rows for q, k and v. Those for q include any gates."""
        keys = self.num_key_value_heads * self.head_dim
        return self.attention_size * (1 + self.attention_gate), keys, keys

    def gain(self, stored: Tensor) -> Tensor:
        """Return what a norm multiplies by. Adding one in 16 bits would lose most small gains."""
        if not self.zero_centered_gains:
            return stored
        return 1 + (stored.float() if stored.itemsize < 4 else stored)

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
        """Return the contents of `config.json`, in the oldest version that can hold them."""
        values = asdict(self)
        is_first = self.rotary_dim == self.head_dim and not any(map(values.get, _SECOND_VERSION))
        return {
            "format_version": 1 if is_first else FORMAT_VERSION,
            "model_type": MODEL_TYPE,
            "architectures": ["FusedMTP"],
            **{k: v for k, v in values.items() if not (is_first and k in _SECOND_VERSION)},
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "HeadConfig":
        """Read the contents of `config.json`."""
        if (version := stored.get("format_version")) not in (1, FORMAT_VERSION):
            raise ValueError(
                f"the head has format version {version!r} and this release reads versions up to "
                f"{FORMAT_VERSION}; upgrade fused-mtp"
            )
        if version == 1:  # It ignores unknown fields, and those were unknown.
            stored = {key: value for key, value in stored.items() if key not in _SECOND_VERSION}
        for f in fields(cls):
            if f.default is MISSING and f.default_factory is MISSING and f.name not in stored:
                raise ValueError(f"{f.name} is missing; save the head again")
        return cls(**{f.name: stored[f.name] for f in fields(cls) if f.name in stored})
