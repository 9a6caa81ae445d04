"""What the configs and headers of EAGLE-3, DFlash and DSpark have in common."""

from abc import abstractmethod
from collections.abc import Sequence
from math import prod
from typing import Any, Self, TypeVar, cast

from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from mtp.block.rope import Rope
from mtp.checkpoint.files import Checkpoint
from mtp.checkpoint.formats import FLOAT_TYPES
from mtp.draft.stored import StoredDrafter
from mtp.errors import CheckpointError

T = TypeVar("T")
Shapes = dict[str, tuple[int, ...]]

_REMEDY = "use an EAGLE-3, DFlash or DSpark drafter without that, or a smaller model"
_SECTIONS = ("spec_config", "eagle_config", "dflash_config")  # of a flat config; the last wins
_NAMES = {"eagle": "EAGLE-1 or EAGLE-2", "peagle": "P-EAGLE", "dflash2": "DFlash 2"}
# Settings that would change the arithmetic, with the values that don't.
_FIXED: dict[str, tuple[object, ...]] = {
    "model_type": ("llama", "qwen2", "qwen3"),
    "hidden_act": ("silu",),
    "quantization_config": (),
    "rope_type": ("default", "linear", "llama3", "yarn"),
    "partial_rotary_factor": (1,),
    "is_neox_style": (True,),
    "use_aux_hidden_state": (True,),
    "use_input_layernorm_in_first_layer": (True,),
    "use_last_layernorm": (True,),
    "markov_head_type": ("vanilla",),
    "projector_type": ("dspark",),
}
# These don't bear on drafting, or the tensors tell the same.
_IDLE = {
    *("algorithm", "schema_version", "has_no_defaults_at_init", "return_dict", "use_cache"),
    *("attention_bias", "bias", "mlp_bias", "tie_word_embeddings", "embed_requires_grad"),
    *("enable_confidence_head", "confidence_head_with_markov"),
}
_IDLE_TENSORS = ("t2d", "verifier_lm_head.", "verifier_norm.", "confidence_head.")


class PublishedDrafter(StoredDrafter):
    """Llama's or Qwen3's layers, over some of the base's states."""

    methods: tuple[str, ...]  # vLLM's names for what a subclass reads

    @classmethod
    def recognise(cls, checkpoint: Checkpoint) -> Self | None:
        method = _method_of(checkpoint)
        if method not in (None, "mtp", "eagle3", "dflash", "dspark"):
            what = _NAMES.get(str(method), f"of the kind {method!r}")
            raise CheckpointError(
                f"{checkpoint.source} is {what}, which fused-mtp doesn't run; use an EAGLE-3, "
                "DFlash or DSpark drafter for this model, or a smaller model"
            )
        return cls(checkpoint, method) if method in cls.methods else None

    def __init__(self, checkpoint: Checkpoint, method: str) -> None:
        self.checkpoint, self.method, config = checkpoint, method, checkpoint.config
        self.is_nested = "speculators_model_type" in config
        self._settings, self._read = config, {*_IDLE, *_FIXED}
        layer = self.setting("transformer_layer_config", dict, {})
        own = {k: v for name in _SECTIONS for k, v in self.setting(name, dict, {}).items()}
        rope = {
            key: value
            for name in ("rope_scaling", "rope_parameters")
            for key, value in _section(layer or config, name).items()
        }
        rope["rope_type"] = rope.get("rope_type") or rope.get("type", "default")
        self._settings = config | layer | rope | own
        for name, values in _FIXED.items():
            if (value := self._settings.get(name)) is not None and value not in values:
                raise self.unknown(f"{name} = {value!r}")

        self.hidden, self.vocabulary = self.size("hidden_size"), self.size("vocab_size")
        self.heads, self.layers = self.size("num_attention_heads"), self.size("num_hidden_layers")
        self.kv_heads = self.size("num_key_value_heads", self.heads)
        self.head_dim = self.size("head_dim", self.hidden // self.heads)
        self.base_hidden = self.size("target_hidden_size", self.hidden)
        self.draft_vocabulary = self.size("draft_vocab_size", self.vocabulary)
        self.base_layers = self.setting("num_target_layers", int, 0)  # if it is recorded
        self.eps = self.setting("rms_norm_eps", float, 1e-6)
        self.logit_scale = self.setting("logit_scale", float, 1.0)
        self.rope, self.sliding = self._rope(rope), self._sliding()
        slides = self.setting("use_sliding_window", bool, True)
        self.window = (self.setting("sliding_window", int, 0) if slides else 0) or None
        self.read_settings()
        for name, value in self._settings.items():
            is_switch = value is True or (name in own and value)
            if is_switch and name not in self._read and not name.startswith("_"):
                raise self.unknown(f"{name} = {value!r}")
        self.shapes = self._checked(self.own_shapes() | self._end_shapes())

    @abstractmethod
    def read_settings(self) -> None:
        """Read every setting of this kind. Switches that nobody has read are refused."""

    @abstractmethod
    def own_shapes(self) -> Shapes:
        """List the tensors, but for the embeddings, the output matrix and its map and norm."""

    @abstractmethod
    def taps(self, base_layers: int) -> tuple[int, ...]:
        """Say which layers' inputs it reads, in a base with that many."""

    def mismatch(self, layers: int, vocabulary: int, hidden: int) -> str | None:
        taps, name = self.taps(layers), self.checkpoint.source
        if hidden != self.base_hidden:
            cause = f"a hidden size of {self.base_hidden}, and this one has {hidden}"
        elif vocabulary != self.vocabulary:
            cause = f"{self.vocabulary} tokens, and this one has {vocabulary}"
        elif self.base_layers not in (0, layers):
            cause = f"{self.base_layers} layers, and this one has {layers}"
        elif not all(0 <= tap < layers for tap in taps):
            cause = f"the layers {list(taps)}, counting from 0, and this one has {layers}"
        else:
            return None
        return f"{name} drafts for a model with {cause}; use a drafter made for this model"

    def setting(self, name: str, kind: type[T], default: T | None = None) -> T:
        self._read.add(name)
        value: Any = default if self._settings.get(name) is None else self._settings[name]
        if not (type(value) is kind or (kind is float and type(value) is int)):
            raise self.invalid(name, f"of type {kind.__name__}")
        return cast(T, value)

    def size(self, name: str, default: int | None = None) -> int:
        if (value := self.setting(name, int, default)) < 1:
            raise self.invalid(name, "1 or more")
        return value

    def layer_ids(self, name: str) -> tuple[int, ...]:
        ids = tuple(self.setting(name, list, []))
        if not all(type(n) is int and n >= 0 for n in ids):
            raise self.invalid(name, "a list of layers' numbers")
        return ids

    def invalid(self, name: str, wanted: str) -> CheckpointError:
        return CheckpointError(
            f"{self.checkpoint.source}: {name} in its config must be {wanted}, got "
            f"{self._settings.get(name)!r}; correct it, or download the drafter again"
        )

    def unknown(self, what: str) -> CheckpointError:
        return CheckpointError(
            f"{self.checkpoint.source} has {what}, a variant that fused-mtp doesn't run; {_REMEDY}"
        )

    def layer_shapes(self, prefix: str, inputs: int, has_head_norms: bool) -> Shapes:
        hidden, inner, size = self.hidden, self.size("intermediate_size"), self.head_dim
        shapes: Shapes = {
            "input_layernorm": (hidden,),
            "self_attn.q_proj": (self.heads * size, inputs),
            "self_attn.k_proj": (self.kv_heads * size, inputs),
            "self_attn.v_proj": (self.kv_heads * size, inputs),
            "self_attn.o_proj": (hidden, self.heads * size),
            "post_attention_layernorm": (hidden,),
            "mlp.gate_proj": (inner, hidden),
            "mlp.up_proj": (inner, hidden),
            "mlp.down_proj": (hidden, inner),
        }
        biases = {f"{prefix}.{n}.bias": s[:1] for n, s in shapes.items() if "self_attn" in n}
        shapes |= {f"self_attn.{name}_norm": (size,) for name in "qk" if has_head_norms}
        return {f"{prefix}.{n}.weight": s for n, s in shapes.items()} | self._present(biases)

    def common_facts(self, taps: Sequence[int]) -> dict[str, Any]:
        verifier = _section(_section(self.checkpoint.config, "speculators_config"), "verifier")
        return {
            "form": "speculators" if self.is_nested else "transformers",
            "base_model": verifier.get("name_or_path"),
            "base_states": list(taps) or "2, L/2 and L - 3, of L layers",
            "layers": self.layers,
            "hidden_size": self.hidden,
            "vocab_size": self.vocabulary,
            "draft_vocab_size": self.draft_vocabulary,
            "parameters": sum(prod(shape) for name, shape in self.shapes.items() if name != "d2t"),
        }

    def _rope(self, given: dict[str, Any]) -> Rope:
        # For text, the sections of a multimodal RoPE all turn alike.
        rope = {name: value for name, value in given.items() if not name.startswith("mrope_")}
        self._read |= given.keys()
        try:
            config = LlamaConfig(
                hidden_size=self.head_dim,
                num_attention_heads=1,
                max_position_embeddings=self.size("max_position_embeddings", 2048),
                rope_parameters=rope | {"rope_theta": self.setting("rope_theta", float, 1e4)},
            )
            rotary = LlamaRotaryEmbedding(config)
        except CheckpointError:
            raise
        except Exception as error:  # transformers' validation has classes of its own.
            raise self.unknown(f"the rotary settings {given}") from error
        return Rope(rotary.inv_freq, rotary.attention_scaling)

    def _sliding(self) -> list[bool]:
        kinds = self.setting("layer_types", list, ["full_attention"] * self.layers)[: self.layers]
        known = [kind for kind in kinds if kind in ("full_attention", "sliding_attention")]
        if len(known) < self.layers:
            raise self.invalid("layer_types", "full_attention or sliding_attention for each layer")
        return [kind == "sliding_attention" for kind in kinds]

    def _end_shapes(self) -> Shapes:
        ends: Shapes = {
            "embed_tokens.weight": (self.vocabulary, self.hidden),
            "lm_head.weight": (self.draft_vocabulary, self.hidden),
        }
        shapes = ends if self.hidden != self.base_hidden else self._present(ends)
        if self.draft_vocabulary != self.vocabulary or "d2t" in self.checkpoint.listed:
            shapes["d2t"] = (self.draft_vocabulary,)
        return shapes | {"norm.weight": (self.hidden,)}

    def _present(self, shapes: Shapes) -> Shapes:
        return {name: shape for name, shape in shapes.items() if name in self.checkpoint.listed}

    def _checked(self, shapes: Shapes) -> Shapes:
        checkpoint, listed = self.checkpoint, self.checkpoint.listed
        if left := [n for n in listed if n not in shapes and not n.startswith(_IDLE_TENSORS)]:
            raise self.unknown(f"the tensor {min(left)!r}")
        for name, shape in shapes.items():
            info = checkpoint.describe(name, listed[name]) if name in listed else None
            if info is None or info.shape != shape:
                found = "is missing" if info is None else f"has shape {list(info.shape)}"
                raise CheckpointError(
                    f"{checkpoint.source}: tensor {name!r} {found}, and the config calls for "
                    f"{list(shape)}; download or export the drafter again"
                )
            if name != "d2t" and info.dtype not in FLOAT_TYPES:
                raise self.unknown(f"the tensor {name!r} in {info.dtype}")
        return shapes


def _section(config: dict[str, Any], name: str) -> dict[str, Any]:
    section = config.get(name)
    return section if isinstance(section, dict) else {}


def _method_of(checkpoint: Checkpoint) -> str | None:
    """Tell from the config where possible, since most that are asked about are whole models."""
    config = checkpoint.config
    if "speculators_model_type" in config:
        return str(config["speculators_model_type"])
    architecture = str(config.get("architectures")).lower()
    for method in ("peagle", "eagle3", "eagle", "dflash2", "dspark", "dflash"):
        if method in architecture:
            return method
    # The first EAGLEs call themselves ordinary models.
    if config.get("model_type") not in _FIXED["model_type"]:
        return None
    if "draft_vocab_size" in config:
        return "eagle3"
    if config.get("num_hidden_layers") != 1 or not checkpoint.entry_file:
        return None
    if "midlayer.hidden_norm.weight" in checkpoint.listed:
        return "eagle3"
    is_first = "fc.weight" in checkpoint.listed and "norm.weight" not in checkpoint.listed
    return "eagle" if is_first else None
