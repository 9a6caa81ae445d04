"""Bases for either target, and runtimes that take a GPU's path on a CPU."""

import copy
import inspect
import random

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, Cache

from kernel_checks.random_weights import EVERY_FORMAT, random_matrix
from mtp.draft.tree import Drafting
from mtp.engine.runtime import Runtime
from mtp.generation.api import generate_on
from mtp.model.experts import QuantizedExperts
from mtp.model.linear import QuantizedLinear
from mtp.target.prompts import PromptBatch
from mtp_kernels.compact import HalfTensor
from tests import tiny

DENSE_FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "ernie4_5", "granite"]
EXPERT_FAMILIES = ["mixtral", "qwen3_moe", "ernie4_5_moe", "glm4_moe", "granitemoe"]
RECURRENT_FAMILIES = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"]
FUSED_FAMILIES = DENSE_FAMILIES + EXPERT_FAMILIES + RECURRENT_FAMILIES
QWEN_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
RECORDS_RECURRENCES = hasattr(Cache, "get_recurrent_states_to_keep")
needs_recurrent_history = pytest.mark.skipif(
    not RECORDS_RECURRENCES,
    reason="this transformers doesn't record recurrent states",
)


def hooked(base):
    """Give the base a hook that does nothing, so that it gets the general target."""
    base.register_forward_hook(lambda *_: None)
    return base


def on_target(name, base):
    return base if name == "fused" else hooked(base)


def graphed_runtime(backend=None):
    return Runtime(backend, tiny.replaying_capture)


def generate(runtime, base, head, input_ids, size=None, branches=True, lookup=True, **options):
    return generate_on(runtime, base, Drafting(head, size, branches, lookup), input_ids, **options)


def prompt_batch(ids, mask=None, base=None):
    mask = torch.ones_like(ids) if mask is None else mask
    takes_positions = base is None or "position_ids" in inspect.signature(base.forward).parameters
    positions = (mask.cumsum(1) - 1).clamp_min(0) if takes_positions else None
    return PromptBatch(ids, positions, mask.bool().cpu())


def opened(targets, base, prompt, name=None):
    """Return a target that holds the prompts, and has read none of them."""
    target, reason = targets.open(base, prompt, 64)
    assert name in (None, target.name), reason
    target.add(prompt, 64)
    return target


def random_base(family, seed, **sizes):
    """Return a base with random sizes and options, in which every gain and bias matters."""
    rng = random.Random(f"{family} {seed}")
    kv_heads, layers = rng.randint(1, 3), rng.randint(1, 3)
    heads = kv_heads * rng.randint(1, 3)
    scaled = {"factor": 4.0, "original_max_position_embeddings": 64}
    rope = rng.choice(
        [
            {"rope_type": "default"},
            {"rope_type": "linear", "factor": 2.0},
            {"rope_type": "yarn", **scaled},
            {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **scaled},
            {"rope_type": "dynamic", "factor": 2.0},
        ]
    )
    window, flip = rng.choice([None, 3, 7, 20]), lambda: rng.random() < 0.5
    by_layer = {"use_sliding_window": bool(window), "sliding_window": window}
    by_layer["max_window_layers"] = rng.randrange(layers)
    own = {
        "llama": {"attention_bias": flip(), "mlp_bias": flip()},
        "mistral": {"sliding_window": window},
        "qwen2": by_layer,
        "qwen3": by_layer | {"attention_bias": flip()},
        "ernie4_5": {"use_bias": flip()},
    }
    settings = {
        "vocab_size": tiny.VOCAB,
        "hidden_size": heads * rng.randint(8, 20),
        "intermediate_size": rng.randint(5, 100),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 2 * rng.randint(3, 20),
        "max_position_embeddings": 256,
        "rms_norm_eps": rng.choice([1e-6, 1e-2]),
        "rope_parameters": {"rope_theta": rng.choice([100.0, 1e4])} | rope,
        "tie_word_embeddings": flip(),
        "initializer_range": 0.15,
        "bos_token_id": 1,
        "eos_token_id": None,
        "pad_token_id": None,
    }
    settings |= own[family] if family in own else _newer_options(family, rng, settings | sizes)
    config = AutoConfig.for_model(family, **settings | sizes)
    torch.manual_seed(seed)
    base = AutoModelForCausalLM.from_config(
        config, attn_implementation=rng.choice(["sdpa", "eager"]), experts_implementation="eager"
    )
    for name, tensor in base.state_dict().items():
        if name.endswith("A_log"):  # At the usual rates, a state is gone after a few tokens.
            tensor.uniform_(-4, 1)
        elif tensor.ndim == 1 or name.endswith("correction_bias"):
            tensor += 0.3 * torch.randn_like(tensor)
    return base.eval()


def _newer_options(family, rng, settings):
    flip, layers = lambda: rng.random() < 0.5, settings["num_hidden_layers"]
    groups = rng.randint(1, 3)
    count, inner = groups * rng.randint(3, 7), settings["intermediate_size"]
    top_k, window = rng.randint(1, 3), rng.choice([None, 3, 20])
    routed = {"num_experts_per_tok": top_k, "num_local_experts": count}
    sparse = {"num_experts_per_tok": top_k, "moe_intermediate_size": inner}
    qwen = sparse | {"num_experts": count}
    choices = {"norm_topk_prob": flip(), "mlp_only_layers": [0] * (layers > 1 and flip())}
    shared = {"shared_expert_intermediate_size": inner * rng.randint(1, 2)}
    granite = {"attention_bias": flip(), "attention_multiplier": rng.uniform(0.05, 0.4)}
    granite |= {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 1.5}
    kinds = ["linear_attention", "full_attention", *["linear_attention"] * (layers - 1)]
    key_heads, is_wide = rng.randint(1, 3), settings["hidden_size"] > 256
    rope = settings["rope_parameters"]
    partial = {"rope_parameters": rope | {"partial_rotary_factor": 0.5}}
    partial["head_dim"] = -(-settings["head_dim"] // 4) * 4 + 4
    hybrid = partial | {
        # With less, the gated norm blows rounding up wherever a query recalls almost nothing.
        "rms_norm_eps": 1e-2,
        "attention_bias": flip(),
        "num_hidden_layers": len(kinds),
        "layer_types": rng.sample(kinds, len(kinds)),
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": key_heads * rng.randint(1, 3),
        "linear_key_head_dim": rng.randint(3, 40),
        "linear_value_head_dim": 32 if is_wide else rng.randint(3, 40),
        "linear_conv_kernel_dim": rng.randint(2, 5),
    }
    ernie = {"moe_k": top_k, "moe_num_experts": count, "moe_intermediate_size": inner}
    ernie |= {"moe_num_shared_experts": rng.randint(0, 2), "use_bias": flip()}
    ernie |= {
        "moe_layer_start_index": rng.randrange(layers),
        "moe_norm_min": rng.choice([1e-9, 0.6]),
    }
    glm = {"n_routed_experts": count, "n_group": groups, "topk_group": rng.randint(1, groups)}
    glm |= {"n_shared_experts": rng.randint(1, 2), "first_k_dense_replace": rng.randrange(layers)}
    glm |= {"norm_topk_prob": flip(), "routed_scaling_factor": 1.7, "use_qk_norm": flip()}
    return {
        "granite": granite | {"mlp_bias": flip()},
        "granitemoe": granite | routed,
        "mixtral": routed | {"sliding_window": window},
        "qwen3_moe": qwen
        | choices
        | {"use_sliding_window": bool(window), "sliding_window": window},
        "ernie4_5_moe": ernie,
        "glm4_moe": sparse | partial | glm | {"attention_bias": flip()},
        "qwen3_5_text": hybrid,
        "qwen3_5_moe_text": hybrid | qwen | shared,
        "qwen3_next": hybrid | qwen | shared | choices,
    }[family]


def quantized_base(family, seed):
    """Return a random base whose matrices are in a mix of formats, and its twin in floats."""
    rng = random.Random(seed)
    head_dim, kv_heads = rng.choice([(8, 4), (24, 4), (32, 1), (64, 2)])
    sizes = {"hidden_size": 768, "intermediate_size": rng.choice([96, 256]), "head_dim": head_dim}
    sizes |= {"num_key_value_heads": kv_heads, "num_attention_heads": kv_heads * rng.randint(1, 3)}
    base = random_base(family, seed, **sizes, initializer_range=0.03)
    twin, made = copy.deepcopy(base), {}

    def compact(old):
        fitting = [f for f in EVERY_FORMAT.values() if old.shape[1] % f.block == 0]
        new = random_matrix(rng.choice(fitting), *old.shape, old.dtype, "cpu", len(made))
        made[old] = HalfTensor(old.detach().half()) if rng.random() < 0.15 else new
        return made[old]

    for name, module in list(base.named_modules()):
        if name.endswith(".experts"):
            count, theirs = module.num_experts, twin.get_submodule(name)
            halves = module.gate_up_proj.chunk(rng.randint(1, 2), 1)
            gate_up = tuple(compact(half.flatten(0, 1)) for half in halves)
            down = compact(module.down_proj.flatten(0, 1))
            base.set_submodule(name, QuantizedExperts(count, gate_up, down))
            theirs.gate_up_proj.data = torch.cat([m[:].view(count, -1, 768) for m in gate_up], 1)
            theirs.down_proj.data = down[:].view(count, 768, -1)
        if not isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            continue
        if (old := module.weight) not in made:
            made[old] = torch.nn.Parameter(compact(old), requires_grad=False)
        twin.get_submodule(name).weight.data = made[old].dequantize()
        if isinstance(module, torch.nn.Linear):
            base.set_submodule(name, QuantizedLinear(made[old], module.bias))
        else:
            module.weight = made[old]
    return base, twin
