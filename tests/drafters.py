"""Tiny EAGLE-3, DFlash and DSpark checkpoints, and their arithmetic in plain torch."""

import json
from types import SimpleNamespace

import torch
import torch.nn.functional as F

from tests import tiny

BASE_LAYERS = 8  # the fewest in which EAGLE-3's usual states differ, and aren't neighbours
HEADS, KV_HEADS, HEAD_DIM, INNER, RANK, THETA, EPS = 6, 2, 16, 96, 32, 300.0, 1e-5
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 7}

# `config` and `layer` are stored. The rest tells the reference what they mean.
FORMS = {
    "eagle3": {"taps": (2, 4, 5), "config": {"architectures": ["LlamaForCausalLM"]}},
    "eagle3 from specforge": {
        "taps": (2, 3, 7),
        "is_reduced": False,
        "config": {
            "architectures": ["LlamaForCausalLMEagle3"],
            "eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 6], "norm_before_fc": True},
        },
    },
    "eagle3 from speculators": {
        "taps": (1, 6),
        "layers": 2,
        "has_embeddings": True,
        "layer": {"model_type": "qwen3", "attention_bias": True, **SLIDING},
        "config": {
            "eagle_aux_hidden_state_layer_ids": [1, 6],
            **dict.fromkeys(["norm_before_residual", "fc_norm", "norm_output"], True),
        },
    },
    "dflash": {
        "taps": (2, 6),
        "layers": 2,
        "is_reduced": False,
        "layer": {"model_type": "qwen3", "num_target_layers": BASE_LAYERS},
        "config": {
            "architectures": ["DFlashDraftModel"],
            "block_size": 7,
            "dflash_config": {
                "mask_token_id": 2,
                "input_embedding_scale": 2.0,
                "output_multiplier": 1.5,
                "final_logit_softcapping": 4.0,
            },
        },
    },
    "dflash from speculators": {
        "taps": (1, 3, 7),
        "layers": 2,
        "layer": {"model_type": "qwen3", **SLIDING},
        "config": {
            "aux_hidden_state_layer_ids": [1, 3, 7],
            "block_size": 4,
            "mask_token_id": 2,
            "sliding_window_non_causal": False,
        },
    },
    "dspark": {
        "taps": (1, 5),
        "layers": 2,
        "has_embeddings": True,
        "layer": {"model_type": "qwen3"},
        "config": {
            "architectures": ["Qwen3DSparkModel"],
            "target_layer_ids": [0, 4],
            "block_size": 6,
            "mask_token_id": 2,
            "markov_rank": RANK,
            "enable_confidence_head": True,
        },
    },
}


def base_model(model_type="llama", **settings):
    return tiny.guessable_model(model_type, num_hidden_layers=BASE_LAYERS, **settings)[0]


def save_drafter(folder, form="eagle3", vocabulary=tiny.VOCAB, **changes):
    """Write one of `FORMS` for a `base_model`, with those changes to its config."""
    usual = {"layers": 1, "is_reduced": True, "has_embeddings": False, "layer": {}}
    own = SimpleNamespace(**usual | FORMS[form], method=form.split()[0], folder=folder)
    own.tokens = vocabulary * 3 // 4 if own.is_reduced else vocabulary
    layer = {
        "model_type": "llama",
        "vocab_size": vocabulary,
        "hidden_size": tiny.HIDDEN,
        "intermediate_size": INNER,
        "num_hidden_layers": own.layers,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_DIM,
        "rms_norm_eps": EPS,
        "rope_theta": THETA,
        **own.layer,
    }
    config = {"draft_vocab_size": own.tokens} | own.config
    own.settings = layer | config | config.get("eagle_config", {}) | config.get("dflash_config", {})
    own.prefixes = [f"layers.{n}" for n in range(own.layers)]
    if "speculators" in form:
        layer = {"speculators_model_type": own.method, "transformer_layer_config": layer}
    elif own.method == "eagle3":
        own.prefixes = ["midlayer"]
    own.tensors = _tensors(own, vocabulary)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(layer | config | changes))
    tiny.write_tensors(folder, own.tensors)
    return own


def _tensors(own, vocabulary):
    hidden, settings, is_eagle = tiny.HIDDEN, own.settings, own.method == "eagle3"
    joined, generator = len(own.taps) * hidden, torch.Generator().manual_seed(1)
    shapes = {"fc": (hidden, joined), "norm": (hidden,)}
    shapes[f"{own.prefixes[0]}.hidden_norm" if is_eagle else "hidden_norm"] = (hidden,)
    for prefix in own.prefixes:
        inputs = 2 * hidden if is_eagle and prefix == own.prefixes[0] else hidden
        layer = {
            "input_layernorm": (hidden,),
            "post_attention_layernorm": (hidden,),
            "self_attn.q_proj": (HEADS * HEAD_DIM, inputs),
            "self_attn.k_proj": (KV_HEADS * HEAD_DIM, inputs),
            "self_attn.v_proj": (KV_HEADS * HEAD_DIM, inputs),
            "self_attn.o_proj": (hidden, HEADS * HEAD_DIM),
            "mlp.gate_proj": (INNER, hidden),
            "mlp.up_proj": (INNER, hidden),
            "mlp.down_proj": (hidden, INNER),
        }
        if settings["model_type"] == "qwen3":
            layer |= {"self_attn.q_norm": (HEAD_DIM,), "self_attn.k_norm": (HEAD_DIM,)}
        shapes |= {f"{prefix}.{name}": shape for name, shape in layer.items()}
    if is_eagle or own.is_reduced:
        shapes["lm_head"] = own.tokens, hidden
    if own.has_embeddings:
        shapes["embed_tokens"] = vocabulary, hidden
    if settings.get("norm_before_fc"):
        shapes["input_norm"] = (joined,)
    if settings.get("fc_norm"):
        shapes |= {f"fc_norm.{n}": (hidden,) for n in range(len(own.taps))}
    if own.method == "dspark":
        shapes["markov_head.markov_w1"] = vocabulary, RANK
        shapes["markov_head.markov_w2"] = own.tokens, RANK
        shapes["confidence_head.proj"] = 1, hidden + RANK
    tensors = {}
    for name, shape in shapes.items():
        values = torch.randn(shape, generator=generator)
        scale = 1 if name.endswith(("embed_tokens", "w1")) else shape[-1] ** -0.5
        tensors[f"{name}.weight"] = 1 + 0.3 * values if len(shape) == 1 else values * scale
        if settings.get("attention_bias") and "self_attn" in name and len(shape) == 2:
            tensors[f"{name}.bias"] = 0.3 * torch.randn(shape[0], generator=generator)
    if own.is_reduced:
        kept = torch.randperm(vocabulary, generator=generator)[: own.tokens].sort().values
        tensors["d2t"] = kept - torch.arange(own.tokens)
        tensors["t2d"] = torch.isin(torch.arange(vocabulary), kept)
    return {name: t.bfloat16() if t.is_floating_point() else t for name, t in tensors.items()}


class Reference:
    """Recomputes everything for each node, with no cache."""

    def __init__(self, drafter, base, rounded=lambda name, matrix: matrix):
        self._own, self._base, self._get = drafter, base, drafter.settings.get
        shared = {
            "embed_tokens.weight": base.get_input_embeddings(),
            "lm_head.weight": base.lm_head,
        }
        self._tensors = {name: layer.weight.detach().cpu() for name, layer in shared.items()} | {
            name: rounded(name, t.float()) if t.ndim == 2 else t.float()
            for name, t in drafter.tensors.items()
        }
        self._ids = torch.arange(drafter.tokens) + drafter.tensors.get("d2t", 0)

    def states(self, tokens):
        """Return the states of all the tokens but the last."""
        given = torch.tensor([tokens[:-1]], device=self._base.device)
        hidden = self._base(given, output_hidden_states=True).hidden_states
        return torch.cat([hidden[tap][0] for tap in self._own.taps], 1).cpu()

    def logits(self, states, tokens, branch):
        """Return them by the base's ids. `states` may begin later than the tokens."""
        run = self._eagle if self._own.method == "eagle3" else self._block
        logits = torch.full([self._get("vocab_size")], -torch.inf)
        return logits.index_copy(0, self._ids, run(states, tokens, branch))

    def _eagle(self, states, tokens, branch):
        if self._get("norm_before_fc"):
            states = self._norm("input_norm", states)
        if self._get("fc_norm"):
            parts = states.split(tiny.HIDDEN, 1)
            states = torch.cat([self._norm(f"fc_norm.{n}", x) for n, x in enumerate(parts)], 1)
        inputs, following = self._linear("fc", states), [*tokens[-len(states) :], *branch]
        first, *rest = self._own.prefixes
        for _ in range(len(branch) + 1):
            embeds = self._norm(f"{first}.input_layernorm", self._embed(following[: len(inputs)]))
            normed = self._norm(f"{first}.hidden_norm", inputs)
            x = normed if self._get("norm_before_residual") else inputs
            x = self._layer(0, x, torch.cat([embeds, normed], 1), True)
            for index, prefix in enumerate(rest, 1):
                x = self._layer(index, x, self._norm(f"{prefix}.input_layernorm", x), True)
            last = self._norm("norm", x[-1:])
            inputs = torch.cat([inputs, last if self._get("norm_output") else x[-1:]])
        return self._linear("lm_head", last[0])

    def _block(self, states, tokens, branch):
        context = self._norm("hidden_norm", self._linear("fc", states))
        block = [tokens[-1]] + [self._get("mask_token_id")] * (self._get("block_size") - 1)
        x = self._embed(block) * self._get("input_embedding_scale", 1)
        for index, prefix in enumerate(self._own.prefixes):
            seen = torch.cat([context, self._norm(f"{prefix}.input_layernorm", x)])
            x = self._layer(index, x, seen, self._slides(index))
        is_dspark = self._own.method == "dspark"
        logits = self._linear("lm_head", self._norm("norm", x[len(branch) + (not is_dspark)]))
        if is_dspark:
            row = self._tensors["markov_head.markov_w1.weight"][[*tokens, *branch][-1]]
            return logits + self._linear("markov_head.markov_w2", row)
        logits, cap = (
            logits * self._get("output_multiplier", 1),
            self._get("final_logit_softcapping"),
        )
        return cap * (logits / cap).tanh() if cap else logits

    def _layer(self, index, x, seen, is_causal):
        """`seen` is attention's input, whose last rows are those of `x`."""
        prefix, places = self._own.prefixes[index], torch.arange(len(seen))
        turns = torch.polar(
            torch.ones(1), places[:, None] * THETA ** (-torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
        )

        def heads(name):
            y = self._linear(f"{prefix}.self_attn.{name}_proj", seen).view(len(seen), -1, HEAD_DIM)
            y = y.transpose(0, 1)
            if name == "v":
                return y
            if self._get("model_type") == "qwen3":
                y = self._norm(f"{prefix}.self_attn.{name}_norm", y)
            y = torch.complex(*y.chunk(2, 2)) * turns
            return torch.cat([y.real, y.imag], 2)

        back = places[:, None] - places
        mask = ((back >= 0) | (not is_causal)) & (
            back < (self._get("sliding_window") if self._slides(index) else len(seen))
        )
        mixed = F.scaled_dot_product_attention(*map(heads, "qkv"), mask, enable_gqa=True)
        x = (
            x
            + self._linear(f"{prefix}.self_attn.o_proj", mixed.transpose(0, 1).flatten(1))[
                -len(x) :
            ]
        )
        y = self._norm(f"{prefix}.post_attention_layernorm", x)
        gate, up = (self._linear(f"{prefix}.mlp.{name}_proj", y) for name in ("gate", "up"))
        return x + self._linear(f"{prefix}.mlp.down_proj", F.silu(gate) * up)

    def _slides(self, index):
        return self._get("layer_types", [None] * self._own.layers)[index] == "sliding_attention"

    def _embed(self, tokens):
        return F.embedding(torch.tensor(tokens), self._tensors["embed_tokens.weight"])

    def _linear(self, name, x):
        return F.linear(x, self._tensors[f"{name}.weight"], self._tensors.get(f"{name}.bias"))

    def _norm(self, name, x):
        return F.rms_norm(x, x.shape[-1:], self._tensors[f"{name}.weight"], EPS)
