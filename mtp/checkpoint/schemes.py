"""How each family of checkpoints names its head. A new family is one more entry."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from mtp.errors import CheckpointError
from mtp.head.folder import ERNIE_NAMES

Names = Mapping[str, tuple[str, ...]]

# What wrapping a model adds to its tensors' names: at their start, and at any depth.
_OUTER = re.compile(r"^(?:(?:base_model|decoder|language_model|model|module|transformer)\.)+")
_INNER = re.compile(
    r"\b(?:_checkpoint_wrapped_module|_fsdp_wrapped_module|_orig_mod|base_layer)\.",
)
# One tensor that holds a parameter's parts, by the module of the first part.
STACKED_MODULES = {"q_proj": "qkv_proj", "gate_proj": "gate_up_proj"}
# Computed from the config, and saved by older versions of transformers.
RECOMPUTED = re.compile(r"\brotary_emb\.(?:inv_freq|original_inv_freq|cos_cached|sin_cached)$")
# The tensors that each way of quantising stores beside a weight, or in its place.
QUANTISED = {
    "GPTQ or AWQ": re.compile(r"\.(?:qweight|qzeros|g_idx)$"),
    "bitsandbytes": re.compile(r"\.(?:absmax|quant_map|quant_state\.\w+|SCB|weight_format)$"),
    "compressed-tensors": re.compile(r"\.weight_packed$"),
    "FP8 or int8 with scales": re.compile(r"\.(?:weight_scale\w*|input_scale|scales?)$"),
}


def unwrapped(name: str) -> str:
    return _OUTER.sub("", _INNER.sub("", name))


def is_named(name: str, plain: str) -> bool:
    # The first test spares the patterns most of a checkpoint's many thousand names.
    return plain.partition(".")[0] in name and unwrapped(name) == plain


@dataclass(frozen=True)
class NamingScheme:
    family: str
    marker: str  # a pattern that finds the tensors that belong to the head alone
    names: Names
    model_types: tuple[str, ...]  # The first one's config class gives the family's defaults.
    settings: Mapping[str, Any] = field(default_factory=dict)  # of `HeadConfig`
    hidden_first: bool = False  # in the projection's input
    follows_base_layers: bool = False  # its layers' numbers continue the base's

    def owns(self, name: str) -> bool:
        return re.search(self.marker, unwrapped(name)) is not None


@dataclass(frozen=True)
class Unsupported:
    family: str
    marker: str
    model_type: str  # a prefix, which tells apart families with the same names
    reason: str


def _respelled(changes: Mapping[str, str]) -> Names:
    """Return ERNIE's names with some of their parts replaced."""
    parts = re.compile("|".join(map(re.escape, changes)))
    return {
        parameter: tuple(parts.sub(lambda part: changes[part[0]], name) for name in names)
        for parameter, names in ERNIE_NAMES.items()
    }


ERNIE = NamingScheme("ERNIE", r"^(?!layers\.)(?:.*\.)?mtp_", ERNIE_NAMES, ("ernie4_5_moe",))
# The first scheme that owns a tensor has it.
SCHEMES = (
    NamingScheme(
        "MiMo",
        r"\bmtp_layers\.",
        _respelled(
            {
                "mtp_emb_norm.{layer}": "mtp_layers.{layer}.token_layernorm",
                "mtp_hidden_norm.{layer}": "mtp_layers.{layer}.hidden_layernorm",
                "mtp_linear_proj.{layer}": "mtp_layers.{layer}.input_proj",
                "mtp_block.{layer}": "mtp_layers.{layer}",
                "model.norm": "model.mtp_layers.{layer}.final_layernorm",
            }
        ),
        ("qwen2", "mimo"),
        {"rope_interleaved": False, "qkv_bias": True},
        hidden_first=True,
    ),
    NamingScheme(
        "ERNIE (vLLM's names)",
        r"^layers\.\d+\.mtp_",
        _respelled(
            {
                f"mtp_{part}.{{layer}}": f"layers.{{layer}}.mtp_{part}"
                for part in ("emb_norm", "hidden_norm", "linear_proj", "block")
            }
        ),
        ("ernie4_5_moe",),
        follows_base_layers=True,
    ),
    ERNIE,
)

_QWEN = r"^mtp\.(?:fc\.|pre_fc_norm_)"
_EXTRA_LAYER = r"\blayers\.\d+\.(?:enorm|hnorm|eh_proj)\."
_GATED = "its block has gated attention and norms that add 1 to their gains"
_EXPERTS = "its block is a mixture of experts"
UNSUPPORTED = (
    Unsupported("Qwen3.5", _QWEN, "qwen3_5", _GATED),
    Unsupported("Qwen3-Next", _QWEN, "qwen3_next", _GATED),
    Unsupported("DeepSeek-V3", _EXTRA_LAYER, "deepseek", _EXPERTS),
    Unsupported("GLM-4.5", _EXTRA_LAYER, "glm4", _EXPERTS),
    Unsupported(
        "EAGLE",
        r"^(?:fc\.weight$|midlayer\.|d2t$)",
        "",
        "it joins its inputs in another way than an MTP head",
    ),
)


def scheme_of(name: str) -> NamingScheme | None:
    """Return the scheme of a head's tensor, or `None` for a tensor of the base."""
    return next((s for s in SCHEMES if s.owns(name)), None) if "mtp_" in name else None


def _unsupported(names: Collection[str], model_type: str) -> list[Unsupported]:
    plain = "\n".join(map(unwrapped, names))
    found = [entry for entry in UNSUPPORTED if re.search(entry.marker, plain, re.MULTILINE)]
    return [entry for entry in found if model_type.startswith(entry.model_type)] or found


def family_of(names: Collection[str], model_type: str) -> str | None:
    """Name the family of the head among `names`, supported or not."""
    families = " or ".join(entry.family for entry in _unsupported(names, model_type))
    return families or next((scheme.family for scheme in map(scheme_of, names) if scheme), None)


def refuse_unsupported(source: str, names: Collection[str], model_type: str) -> None:
    """Raise if `names` are those of a head whose arithmetic we don't have."""
    if not (found := _unsupported(names, model_type)):
        return
    example = next(name for name in names if re.search(found[0].marker, unwrapped(name)))
    raise CheckpointError(
        f"{source}: tensor {example!r} belongs to a head in the style of "
        f"{family_of(names, model_type)}, which fused-mtp can't run: "
        f"{found[0].reason}. Use your engine's own support for it, or train a head with `mtp train`"
    )
