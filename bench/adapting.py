"""What `mtp train --init` gains, on prompts that are made from Python's standard library.

domain: explaining its functions. fine-tune: a LoRA that answers with their docstrings in capitals.
Heads are scored on functions from other modules than those that anything was trained on.
"""

import argparse
import ast
import json
import random
import subprocess
import sys
import sysconfig
import textwrap
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from peft import LoraConfig, get_peft_model

from bench import hardware
from bench.answers import answers
from mtp.cli.models import prepare
from mtp.cli.options import add_base_options, at_least, base_option_words
from mtp.data.chat import encode_prompt
from mtp.generation.models import load_base
from mtp.model.placement import chosen_device
from mtp.train.objective.held_out import measure
from mtp.train.start import continued_head

SOURCE_CHARACTERS = range(200, 500)
TEST_PROMPTS, NEW_TOKENS = 48, 128
LORA_STEPS, LORA_ROWS = 60, 4


class Function(NamedTuple):
    name: str
    source: str
    docstring: str


def functions_in(path):
    text = path.read_text(encoding="utf-8")
    lines = text.splitlines()
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.FunctionDef):
            source = textwrap.dedent("\n".join(lines[node.lineno - 1 : node.end_lineno]))
            yield Function(f"{path.stem}.{node.name}", source, ast.get_docstring(node) or "")


def split_library():
    """Return functions to train on, and those of every eighth module, each in a seeded order."""
    parts = [], []
    for place, path in enumerate(sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))):
        parts[place % 8 == 0].extend(functions_in(path))
    return [random.Random(0).sample(part, len(part)) for part in parts]


def to_explain(functions):
    chosen = (f.source for f in functions if len(f.source) in SOURCE_CHARACTERS)
    return [f"Explain what this function does.\n\n```python\n{source}\n```" for source in chosen]


def in_capitals(functions):
    chosen = (f for f in functions if len(f.docstring) > 100)
    return {f"What does {f.name} do?": " ".join(f.docstring.split()).upper() for f in chosen}


def write_prompts(path, prompts):
    path.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    return path


def fine_tune(arguments, examples, folder):
    base, tokenizer = load_base(prepare(arguments))
    torch.manual_seed(0)
    model = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3)
    rows = []
    for prompt, answer in list(examples.items())[: LORA_STEPS * LORA_ROWS]:
        asked = encode_prompt(tokenizer, [{"role": "user", "content": prompt}])
        reply = tokenizer.encode(answer + tokenizer.eos_token, add_special_tokens=False)[:64]
        rows.append(torch.tensor([asked + reply, [-100] * len(asked) + reply]).T)
    for start in range(0, len(rows), LORA_ROWS):
        batch = torch.nn.utils.rnn.pad_sequence(rows[start : start + LORA_ROWS], True, -100)
        ids, labels = batch.to(base.device).unbind(-1)
        model(input_ids=ids.clamp(min=0), labels=labels.contiguous()).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)


def adapt(arguments, model, prompts):
    data, head = write_prompts(arguments.out / "train.jsonl", prompts), arguments.out / "head"
    words = [model, f"--out={head}", f"--init={arguments.model}", f"--data={data}"]
    words += [f"--minutes={arguments.minutes}", *base_option_words(arguments)]
    subprocess.run([sys.executable, "-m", "mtp", "train", *words], check=True)
    return str(head)


def tokens_per_pass(arguments, model, heads, prompts):
    base, tokenizer = load_base(replace(prepare(arguments), source=model))
    encoded = [
        encode_prompt(tokenizer, [{"role": "user", "content": prompt}])
        for prompt in list(prompts)[:TEST_PROMPTS]
    ]
    texts = list(answers(base, encoded, NEW_TOKENS))
    return [s.tokens_per_pass for s in measure([continued_head(base, h) for h in heads], texts)]


def domain(arguments):
    train, test = map(to_explain, split_library())
    model = arguments.model
    before, after = tokens_per_pass(arguments, model, [model, adapt(arguments, model, train)], test)
    print(f"Tokens per pass: {before:.3f} before, {after:.3f} after: {after / before - 1:+.1%}")


def tuned(arguments):
    train, test = map(in_capitals, split_library())
    model, adapter = arguments.model, arguments.out / "adapter"
    if not adapter.exists():
        fine_tune(arguments, train, adapter)
    (original,) = tokens_per_pass(arguments, model, [model], test)
    heads = [model, adapt(arguments, str(adapter), train)]
    before, after = tokens_per_pass(arguments, str(adapter), heads, test)
    print(f"Tokens per pass: {original:.3f} without the LoRA, {before:.3f} with it, ", end="")
    print(f"{after:.3f} adapted: {(after - before) / (original - before):.0%} of the loss")


CASES = {"domain": domain, "fine-tune": tuned}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("case", choices=CASES)
    add_base_options(parser)
    parser.add_argument("--out", type=Path, required=True, help="for the prompts and the weights")
    parser.add_argument("--minutes", type=at_least(1), default=5)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    print(hardware.describe(chosen_device(arguments.device)), flush=True)
    CASES[arguments.case](arguments)


if __name__ == "__main__":
    main()
