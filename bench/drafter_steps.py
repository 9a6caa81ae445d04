"""What a round of each published drafter costs beside a pass, at Qwen3-4B's shape in 4 bits.

The weights are random, so this tells nothing of how many drafts are accepted. It gives the tokens
per pass at which a chain of drafts breaks even. The cases take turns, a round at a time.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import Qwen3Config, Qwen3ForCausalLM

import mtp
from kernel_checks.random_weights import random_matrix
from mtp.draft.tree import Drafting
from mtp.engine.engine import Engine
from mtp.engine.request import Request
from mtp.engine.sampler import Sampler, SamplingParams
from mtp.model.linear import QuantizedLinear
from mtp_kernels.formats import FORMATS, PANEL
from mtp_kernels.quantized import QuantizedTensor

QWEN3_4B = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
TINY = {"vocab_size": 1024, "hidden_size": 256, "intermediate_size": 256, "head_dim": 16}
_BLOCK = {"num_hidden_layers": 5, "target_layer_ids": [1, 9, 17, 25, 33], "mask_token_id": 0}
# As the published configs have them. Each layer is as wide as the base's.
DRAFTERS = {
    "EAGLE-3": {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "draft_vocab_size": 32000,
    },
    "DFlash": {"architectures": ["DFlashDraftModel"], "block_size": 16, **_BLOCK},
    "DSpark": {
        "architectures": ["Qwen3DSparkModel"],
        "block_size": 7,
        "markov_rank": 256,
        **_BLOCK,
    },
}
WARM_UP = 3  # rounds


def packed(name, outputs, inputs, dtype, device):
    """Repeating a few random rows is quick, and they cost as much to read as any."""
    format = FORMATS[name]
    some = random_matrix(format, 16 * PANEL, inputs, dtype, device).contents
    panels = some[torch.arange(-(-outputs // PANEL)) % len(some)]
    return QuantizedTensor(panels, format, outputs, dtype)


def random_base(shape, device):
    """Its layers are Q4_K, and its tied embeddings Q6_K."""
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    config = Qwen3Config(**{k: v for k, v in shape.items() if k != "model_type"})
    with torch.device("meta"):
        base = Qwen3ForCausalLM(config).eval()
    for name, module in list(base.named_modules()):
        if isinstance(module, torch.nn.Linear):
            format = "Q6_K" if module is base.lm_head else "Q4_K"
            matrix = packed(format, *module.weight.shape, dtype, device)
            base.set_submodule(name, QuantizedLinear(matrix))
        elif name.endswith("norm"):
            gain = torch.ones(module.weight.shape, dtype=dtype, device=device)
            module.weight = torch.nn.Parameter(gain, False)
    base.model.embed_tokens.weight = base.lm_head.weight
    base.model.rotary_emb = type(base.model.rotary_emb)(config).to(device)
    return base


def write_drafter(folder, config):
    hidden, inner, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = (size * config[f"num_{kind}_heads"] for kind in ("attention", "key_value"))
    is_eagle, vocabulary = "draft_vocab_size" in config, config["vocab_size"]
    inputs, tensors = hidden * (1 + is_eagle), {}
    layer = {
        "self_attn.q_proj": (queries, inputs),
        "self_attn.k_proj": (keys, inputs),
        "self_attn.v_proj": (keys, inputs),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
    }
    shapes = {"fc": (hidden, hidden * (3 if is_eagle else 5)), "norm": (hidden,)}
    if is_eagle:
        kept = min(config["draft_vocab_size"], vocabulary)
        config, tensors["d2t"] = config | {"draft_vocab_size": kept}, torch.zeros(kept).long()
        shapes |= {"lm_head": (kept, hidden), "layers.0.hidden_norm": (hidden,)}
    else:
        layer |= {"self_attn.q_norm": (size,), "self_attn.k_norm": (size,)}
        shapes["hidden_norm"] = (hidden,)
    if rank := config.get("markov_rank"):
        shapes |= {f"markov_head.markov_w{n}": (vocabulary, rank) for n in (1, 2)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
    for name, (rows, *columns) in shapes.items():
        some = torch.randn(256, *columns) * (columns[0] ** -0.5 if columns else 1)
        tensors[f"{name}.weight"] = some.bfloat16()[torch.arange(rows) % len(some)]
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def rounds(base, drafter, drafts, prompt):
    """Yield the seconds that each round spends on drafting, and on the rest."""
    engine = Engine(base, Drafting(drafter, drafts, branches=False, lookup=False))
    request = Request.of_tokens(prompt, [Sampler(SamplingParams(1024))])
    engine.add(request)
    while not request.samplers[0].tokens:
        engine.step()
    if request.stats.target != "fused":
        raise ValueError(f"the fused target doesn't apply, as {request.stats.target_reason}")
    while True:
        before = dict(request.stats.seconds)
        engine.step()
        if request.error:
            raise request.error
        spent = {phase: total - before[phase] for phase, total in request.stats.seconds.items()}
        yield spent.pop("draft"), sum(spent.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--drafts", type=int, nargs="+", default=[3, 7], help="in a chain")
    parser.add_argument("--draft-vocab", type=int)
    parser.add_argument("--prompt", type=int, default=128, help="tokens")
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tiny", action="store_true", help="narrow layers, for a trial")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    shape = QWEN3_4B | (TINY if arguments.tiny else {})
    base = random_base(shape, arguments.device)
    prompt = torch.randint(shape["vocab_size"], [arguments.prompt]).tolist()
    cases = {("none", 0): rounds(base, None, 0, prompt)}
    for name, config in DRAFTERS.items():
        with tempfile.TemporaryDirectory() as folder:
            write_drafter(Path(folder), shape | config)
            drafter = mtp.load_head(base, folder, draft_vocab=arguments.draft_vocab)
        cases |= {(name, n): rounds(base, drafter, n, prompt) for n in arguments.drafts}
    turns = [[*map(next, cases.values())] for _ in range(WARM_UP + arguments.rounds)][WARM_UP:]
    medians = [
        [1e3 * statistics.median(part) for part in zip(*times, strict=True)]
        for times in zip(*turns, strict=True)
    ]
    plain = sum(medians[0])
    print("| Drafter | Drafts | Drafting, ms | Pass, ms | Drafting, in plain passes | Break-even |")
    print("|---|---|---|---|---|---|")
    for (name, drafts), (drafting, rest) in zip(cases, medians, strict=True):
        ratios = f"{drafting / plain:.2f} | {(drafting + rest) / plain:.2f}"
        print(f"| {name} | {drafts} | {drafting:.1f} | {rest:.1f} | {ratios} |")


if __name__ == "__main__":
    main()
