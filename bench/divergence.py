"""How far a quantised model's predictions are from those of the same model in floats.

For a GGUF the reference is its own weights, dequantised, so the figure is the cost of the kernels'
rounding. With --quantize it is the checkpoint, so the figure is mostly the weights' rounding.
"""

import argparse
import copy
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from bench.base_passes import FusedPasses
from mtp.cli.models import prepare
from mtp.cli.options import add_base_options, at_least
from mtp.evaluate.prompts import read_prompts, sample
from mtp.generation.models import load_base
from mtp.model.linear import QuantizedLinear, is_quantized
from mtp.target.checks import Trial, relative_error, tolerance
from mtp_kernels.compact import CompactTensor

CONTEXT = 256
SCORED = slice(CONTEXT // 2, CONTEXT - 1)  # as llama-perplexity has it


def dequantized(model):
    twin = copy.deepcopy(model)
    for module in twin.modules():
        if isinstance(getattr(module, "weight", None), CompactTensor):
            module.weight = torch.nn.Parameter(module.weight.dequantize(), requires_grad=False)
        if type(module) is QuantizedLinear:
            module.__class__ = torch.nn.Linear
    return twin


def fused_logits(base, ids):
    """Return the logits after all but the first of `ids` [seq]."""
    with FusedPasses(base, ids[None, :1], len(ids)).after_prompt() as verify:
        return verify(ids[1:].tolist()).clone()


def llama_cpp(program, file, text, count):
    """Return the tokens [count, CONTEXT] that it made of the text, and its scored logits."""
    with tempfile.TemporaryDirectory() as folder:
        source, stored = Path(folder, "text"), Path(folder, "logits")
        source.write_text(text, encoding="utf-8")
        sizes = ["--ctx-size", str(CONTEXT), "--chunks", str(count), "--offline"]
        command = [program, "--model", file, "--file", source, "--save-all-logits", stored, *sizes]
        subprocess.run(command, capture_output=True, check=True)
        data = stored.read_bytes()
    _, vocabulary, count = np.frombuffer(data, np.int32, 3, 8)
    ids = np.frombuffer(data, np.int32, count * CONTEXT, 20).reshape(count, CONTEXT)
    # A row is a scale, an offset, and then 16-bit steps.
    rows = np.frombuffer(data, np.uint16, offset=20 + ids.nbytes)
    rows = rows.reshape(count, -1, vocabulary + vocabulary % 2 + 4)
    scales = rows[..., :2].copy().view(np.float32)
    return torch.tensor(ids).long(), torch.from_numpy(rows[..., 4 : 4 + vocabulary] * scales)


def divergence(expected, actual):
    """Return the mean KL divergence in nats, and the share of best tokens that agree."""
    expected, actual = expected.double().log_softmax(-1), actual.double().log_softmax(-1)
    agreement = (expected.argmax(-1) == actual.argmax(-1)).double().mean()
    return torch.stack([(expected.exp() * (expected - actual)).sum(-1).mean(), agreement])


@torch.inference_mode()
def run(arguments):
    spec = prepare(arguments)
    base, tokenizer = load_base(spec)
    if not is_quantized(base):
        raise ValueError("the model isn't quantised; give a GGUF file, or --quantize")
    reference = load_base(replace(spec, quantize=None))[0] if spec.quantize else dequantized(base)
    prompts = sample(read_prompts(arguments.prompts), 48)
    text, logits = "\n\n".join(prompt.messages[-1]["content"] for prompt in prompts), {}
    if arguments.llama_bin:
        if not (program := shutil.which("llama-perplexity", path=arguments.llama_bin)):
            raise ValueError(f"{arguments.llama_bin} has no llama-perplexity; build that target")
        texts, logits["llama.cpp"] = llama_cpp(program, spec.source, text, arguments.chunks)
    else:
        ids = torch.tensor(tokenizer.encode(text))
        texts = ids[: len(ids) // CONTEXT * CONTEXT].view(-1, CONTEXT)[: arguments.chunks]
    texts = texts.to(base.device)
    logits["Ours"] = [fused_logits(base, ids)[SCORED.start - 1 : -1] for ids in texts]
    expected = [reference(ids[None]).logits[0, SCORED] for ids in texts]
    print(f"{sum(map(len, expected)):,} positions\n\n| | KL divergence | Same best token |")
    print("|---|---|---|")
    for name, actual in logits.items():
        nats, share = torch.stack(list(map(divergence, expected, actual))).mean(0)
        print(f"| {name} | {nats:.4f} | {share:.1%} |")

    trial = Trial.at_once(base)
    ids = torch.cat([trial.prompt.inputs[0], torch.tensor(trial.following[0], device=base.device)])
    limit, error = (
        tolerance(base),
        relative_error(fused_logits(base, ids)[-trial.expected.shape[1] :], trial.expected[0]),
    )
    print(f"\nThe first-use check's tokens have an error of {error:.3f}; it allows {limit}.")


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    add_base_options(parser)
    add = parser.add_argument
    add("--prompts", type=Path, metavar="FILE", help="the text to predict (default: built in)")
    add("--chunks", type=at_least(1), default=16, help=f"of {CONTEXT} tokens (default: 16)")
    add("--llama-bin", metavar="FOLDER", help="holds llama-perplexity, to measure on the same file")
    try:
        run(parser.parse_args(words))
    except ValueError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
