"""Check the drafts of EAGLE-3, DFlash and DSpark against their authors' packages, and vLLM.

The packages save random drafters for a base with so few tokens that a draft is often right. Our
logits at every node must be theirs, and every pass must accept as many drafts as in their loop
(z-lab's DFlash) or in vLLM (the rest). Reading the base's next layers instead must fail both.

    make .venv-vllm/installed
    .venv-vllm/bin/pip install --no-deps --target SITE dflash==0.1.0 speculators==0.9.0 \\
        hs-connectors datasets pyarrow pandas multiprocess xxhash pytz python-dateutil
    PYTHONPATH=SITE:. .venv-vllm/bin/python bench/drafter_oracles.py

Only vLLM's newer model runner has DSpark, and on a CPU that takes the official sources:

    PYTHONPATH=.venv-vllm/official:SITE:. VLLM_TARGET_DEVICE=cpu TRITON_INTERPRET=1 \\
        .venv-vllm/bin/python bench/drafter_oracles.py --cases dspark

DeepSeek's form of DSpark and SpecForge's list of layers are not covered. vLLM differs from
speculators' own model in two cases, which this avoids, and in which we follow speculators. With
`sliding_window_non_causal: false`, vLLM makes even DFlash's full-attention layers causal. And vLLM
0.32's CPU kernel gives every layer's context keys the first layer's norm.
"""

import argparse
import json
import os
import sys
import tempfile
from functools import partial
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

os.environ |= {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_LOGGING_LEVEL": "ERROR",
}

import dflash.model as zlab
import speculators
import torch
from safetensors.torch import load_file, save_file
from speculators.models import dflash, dspark, eagle3
from speculators.proposals.greedy import GreedyTokenProposalConfig
from transformers import LlamaConfig, Qwen3Config, Qwen3ForCausalLM

import mtp
from mtp.draft.loading import published_drafter
from mtp.draft.tree import Drafting, TreeBuilder
from mtp.engine.engine import Engine
from mtp.engine.request import Request
from mtp.engine.sampler import Sampler, SamplingParams
from tests.vllm_plugin.engine import answer, engine

TOKENS, KEPT, MASK, LAYERS, BLOCK, NEW = 4, [0, 2, 3], 1, 9, 4, 24
SHAPE = {
    "vocab_size": TOKENS,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    "bos_token_id": None,
    "eos_token_id": None,
}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True}
TOLERANCE = 1e-3  # of a log probability


def randomised(model):
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight.uniform_(0.5, 1.5)
        else:
            weight.normal_(0, 1 if "embed" in name or "w1" in name else weight.shape[1] ** -0.5)
        if "o_proj" in name or "q_norm" in name:  # Otherwise the context hardly changes a guess.
            weight *= 2
    return model.eval()


def states(base, tokens, taps):
    hidden = base(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    return torch.cat([hidden[tap] for tap in taps], -1)


def from_zlab(base, folder, layer=(), **own):
    settings = {"num_target_layers": LAYERS, "block_size": BLOCK, **SHAPE, **dict(layer)}
    config = Qwen3Config(
        num_hidden_layers=2, dflash_config={"mask_token_id": MASK} | own, **settings
    )
    model = randomised(zlab.DFlashDraftModel(config))
    model.save_pretrained(folder)

    def logits(tokens, branch):
        hidden = base(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        block = torch.tensor([[tokens[-1]] + [MASK] * (BLOCK - 1)])
        x = model(
            torch.arange(len(tokens) - 1 + BLOCK)[None],
            noise_embedding=base.model.embed_tokens(block) * own.get("input_embedding_scale", 1),
            target_hidden=zlab.extract_context_feature(hidden, model.target_layer_ids),
        )
        return model.compute_logits(x, base.lm_head)[0, 1 + len(branch)]

    def passes(prompts):
        with patch.object(zlab, "_cuda_time", float):
            run = partial(zlab.dflash_generate, model, base, return_stats=True)
            return [run(torch.tensor([p]), NEW, None).acceptance_lengths for p in prompts]

    return logits, passes


def saved_by_speculators(base, folder, model_class, layer, **own):
    method = model_class.config_class.model_fields["speculators_model_type"].default
    layer._attn_implementation = "eager"
    about = speculators.SpeculatorsConfig(
        algorithm=method,
        proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=3)],
        default_proposal_method="greedy",
        verifier=speculators.VerifierConfig.from_config(base.config, base.name_or_path),
    )
    config = model_class.config_class(
        transformer_layer_config=layer, draft_vocab_size=len(KEPT), speculators_config=about, **own
    )
    model, kept = randomised(model_class(config)), torch.tensor(KEPT)
    model.load_vocab_mappings(
        torch.isin(torch.arange(TOKENS), kept), kept - torch.arange(len(KEPT))
    )
    model.load_verifier_weights()
    if method != "eagle3":  # On a CPU, vLLM gives every layer's context the first one's key norm.
        model.layers[1].self_attn.k_norm.weight.copy_(model.layers[0].self_attn.k_norm.weight)
    model.save_pretrained(folder)
    return model


def widened(logits):
    return torch.full([TOKENS], -torch.inf).index_copy(0, torch.tensor(KEPT), logits)


def from_speculators_eagle(base, folder, kind=LlamaConfig, layers=1, is_flat=False, **own):
    layer = kind(num_hidden_layers=layers, **SHAPE)
    model = saved_by_speculators(base, folder, eagle3.Eagle3DraftModel, layer, **own)
    taps = speculators.models.utils.resolve_target_layer_ids(
        model.target_layer_ids, base.name_or_path
    )
    if is_flat:  # as SpecForge names things; vLLM alone then decides which layers are read
        tensors = load_file(folder / "model.safetensors")
        tensors = {name.replace("layers.0", "midlayer"): t.clone() for name, t in tensors.items()}
        save_file(tensors, folder / "model.safetensors")
        flat = {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": len(KEPT)}
        (folder / "config.json").write_text(json.dumps(layer.to_diff_dict() | flat))

    def logits(tokens, branch):
        text, seen = [*tokens, *branch], []
        following = torch.tensor([text[1:]])
        with model.lm_head.register_forward_hook(lambda _, __, result: seen.append(result)):
            hidden = states(base, text[:-1], taps)
            model(hidden, following, torch.zeros_like(following), ttt_steps=len(branch) + 1)
        return widened(seen[-1][0, len(tokens) - 2])

    return logits, partial(passes_in_vllm, base, folder)


def from_speculators_block(base, folder, model_class, layer=(), **own):
    layer, taps = Qwen3Config(num_hidden_layers=2, **SHAPE, **dict(layer)), [1, 4, 6]
    own |= {"aux_hidden_state_layer_ids": taps, "block_size": BLOCK, "mask_token_id": MASK}
    # Without this vLLM makes even full layers causal, which speculators never does.
    own["sliding_window_non_causal"] = True
    model = saved_by_speculators(base, folder, model_class, layer, **own)

    def logits(tokens, branch):
        ids = torch.tensor([tokens + [0] * BLOCK])
        hidden, is_anchor = states(base, ids[0].tolist(), taps), torch.zeros_like(ids)
        is_anchor[0, len(tokens) - 1] = 1
        final, documents = hidden[..., : layer.hidden_size], torch.zeros_like(ids)
        _, block, *_ = model._backbone_forward(
            hidden, ids, is_anchor, final, documents, max_anchors=1
        )
        slot = block[0, len(branch) + (not model.config.sample_from_anchor)]
        if markov := getattr(model, "markov_head", None):
            last = torch.tensor([*tokens, *branch][-1])
            slot = slot + markov.block_bias(prev_token_ids=last, hidden_states=None)
        return widened(slot)

    return logits, partial(passes_in_vllm, base, folder)


def passes_in_vllm(base, folder, prompts):
    method = published_drafter(folder).vllm_method() | {"model": str(folder)}
    options = {"skip_tokenizer_init": True, "additional_config": {}, "max_logprobs": 0}
    with engine(base.name_or_path, method, enable_prefix_caching=False, **options) as llm:
        return [answer(llm, [prompt], max_tokens=NEW)[0].passes[1:] for prompt in prompts]


CASES = {
    "eagle3-flat": partial(from_speculators_eagle, is_flat=True),
    "eagle3-speculators": partial(
        from_speculators_eagle,
        norm_before_residual=True,
        norm_before_fc=True,
        eagle_aux_hidden_state_layer_ids=[1, 3, 7],
    ),
    "eagle3.1": partial(
        from_speculators_eagle, kind=Qwen3Config, layers=2, fc_norm=True, norm_output=True
    ),
    "dflash": from_zlab,
    "dflash-sliding": partial(
        from_zlab,
        layer=SLIDING | {"sliding_window": 6},
        target_layer_ids=[0, 3, 5],
        input_embedding_scale=2.0,
        output_multiplier=0.7,
        final_logit_softcapping=2.0,
    ),
    "dflash-speculators": partial(from_speculators_block, model_class=dflash.DFlashDraftModel),
    "dspark": partial(from_speculators_block, model_class=dspark.DSparkDraftModel, markov_rank=16),
}


def ours(base, drafter, prompts, drafts):
    """Return each pass's count of tokens, and the text, branch and guesses of every node."""
    passes, nodes, build = [], [], TreeBuilder.build

    def noting(builder, depths):
        trees, ((row, text),) = build(builder, depths), builder._rows.items()
        passes[-1].append(len(text.tokens))
        for node in trees[row][:-1]:
            nodes.append(
                ([*text.tokens], node.branch, builder._proposers[0].guesses(row, node.branch))
            )
        return trees

    with patch.object(TreeBuilder, "build", noting):
        for prompt in prompts:
            passes.append([])
            decoder = Engine(base, Drafting(drafter, drafts, branches=False, lookup=False))
            decoder.add(Request.of_tokens(prompt, [Sampler(SamplingParams(NEW))]))
            while decoder.has_work:
                decoder.step()
    return [[b - a for a, b in pairwise(lengths)] for lengths in passes], nodes


def distance(nodes, logits):
    """Return the greatest difference in a log probability."""
    errors = []
    for tokens, branch, guesses in nodes:
        ids, chances = zip(*guesses, strict=True)
        theirs = logits(tokens, branch).log_softmax(0)[list(ids)]
        errors.append((torch.tensor(chances).log() - theirs).abs().max())
    return float(torch.stack(errors).max())


def check(name, base, folder, prompts):
    torch.manual_seed(1)
    logits, their_passes = CASES[name](base, folder)
    drafts = published_drafter(folder).vllm_method()["num_speculative_tokens"]
    right, wrong = (mtp.load_head(base, folder) for _ in range(2))
    wrong.taps = tuple(tap + 1 for tap in wrong.taps)
    (passes, nodes), (wrong_passes, wrong_nodes) = (
        ours(base, drafter, prompts, drafts) for drafter in (right, wrong)
    )
    error, control = distance(nodes[:24], logits), distance(wrong_nodes[:4], logits)
    print(f"{name}: log probabilities differ by {error:.1e}, the control's by {control:.1e}")
    theirs = their_passes(prompts)

    def agreeing(own):
        return sum(a == b[: len(a)] for a, b in zip(own, theirs, strict=True))

    counts = [count for some in passes for count in some]
    print(
        f"{name}: {sum(counts) - len(counts)} drafts accepted in {len(counts)} passes; every pass "
        f"agrees for {agreeing(passes)} of {len(prompts)} prompts, and in the control for "
        f"{agreeing(wrong_passes)}",
        flush=True,
    )
    return error < TOLERANCE < control and agreeing(passes) == len(prompts) > agreeing(wrong_passes)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    default = [name for name in CASES if name != "dspark"]
    parser.add_argument("--cases", nargs="+", choices=CASES, default=default)
    names = parser.parse_args().cases
    torch.manual_seed(0)
    prompts = torch.randint(TOKENS, (6, 9)).tolist()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "base")
        config = Qwen3Config(num_hidden_layers=LAYERS, **SHAPE)
        randomised(Qwen3ForCausalLM(config)).save_pretrained(folder)
        base = Qwen3ForCausalLM.from_pretrained(folder)
        failed = [name for name in names if not check(name, base, Path(scratch, name), prompts)]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else None)


if __name__ == "__main__":
    main()
