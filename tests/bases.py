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
from mtp.model.linear import QuantizedLinear
from mtp.target.prompts import PromptBatch
from mtp_kernels.compact import HalfTensor
from tests import tiny

FUSED_FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "ernie4_5"]
QWEN_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
needs_recurrent_history = pytest.mark.skipif(
    not hasattr(Cache, "get_recurrent_states_to_keep"),
    reason="this transformers doesn't record recurrent states",
)


def hooked(base):
    """Give the base a hook that does nothing, so that it gets the general target."""
    base.register_forward_hook(lambda *_: None)
    return base


def on_target(name, base):
    return base if name == "fused" else hooked(base)


def graphed_runtime(path=None):
    return Runtime(path, tiny.replaying_capture)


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
    settings = dict(
        vocab_size=tiny.VOCAB,
        hidden_size=heads * rng.randint(8, 20),
        intermediate_size=rng.randint(5, 100),
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=2 * rng.randint(3, 20),
        max_position_embeddings=256,
        rms_norm_eps=rng.choice([1e-6, 1e-2]),
        rope_parameters={"rope_theta": rng.choice([100.0, 1e4])} | rope,
        tie_word_embeddings=flip(),
        initializer_range=0.15,
        bos_token_id=1,
        eos_token_id=None,
        pad_token_id=None,
        **own[family],
    )
    config = AutoConfig.for_model(family, **settings | sizes)
    torch.manual_seed(seed)
    base = AutoModelForCausalLM.from_config(
        config, attn_implementation=rng.choice(["sdpa", "eager"])
    )
    for parameter in base.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
    return base.eval()


def quantized_base(family, seed):
    """Return a random base whose matrices are in a mix of formats, and its twin in floats."""
    rng = random.Random(seed)
    head_dim, kv_heads = rng.choice([(8, 4), (24, 4), (32, 1), (64, 2)])
    sizes = {"hidden_size": 768, "intermediate_size": rng.choice([96, 256]), "head_dim": head_dim}
    sizes |= {"num_key_value_heads": kv_heads, "num_attention_heads": kv_heads * rng.randint(1, 3)}
    base = random_base(family, seed, **sizes, initializer_range=0.03)
    twin, made = copy.deepcopy(base), {}
    for name, module in list(base.named_modules()):
        if not isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            continue
        if (old := module.weight) not in made:
            fitting = [f for f in EVERY_FORMAT.values() if old.shape[1] % f.block == 0]
            new = random_matrix(rng.choice(fitting), *old.shape, old.dtype, "cpu", len(made))
            new = HalfTensor(old.detach().half()) if rng.random() < 0.15 else new
            made[old] = torch.nn.Parameter(new, requires_grad=False)
        twin.get_submodule(name).weight.data = made[old].dequantize()
        if isinstance(module, torch.nn.Linear):
            base.set_submodule(name, QuantizedLinear(made[old], module.bias))
        else:
            module.weight = made[old]
    return base, twin
