"""The real model with the head that we ship."""

import json
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

import mtp
from examples.own_loop import decode
from mtp.cli.answer import encode_prompt
from tests import tiny

ROOT = Path(__file__).parent.parent
FOLDER = "mtp/pretrained/SmolLM2-135M-Instruct"
PROMPTS = [
    "How do I keep basil fresh?",
    "Write a Python function that reverses a list.",
    "A farmer has 12 cows and buys 7 more. How many cows does she have?",
]


@pytest.mark.hub
def test_the_shipped_head_saves_passes_and_keeps_the_text():
    base, tokenizer = (
        tiny.load_base(tiny.REAL_MODEL),
        AutoTokenizer.from_pretrained(tiny.REAL_MODEL),
    )
    head, tokens, passes = mtp.load_head(base), 0, 0
    for prompt in PROMPTS:
        ids = encode_prompt(tokenizer, prompt)
        out = mtp.generate(base, head, ids, 3, lookup=False, max_new_tokens=32)
        assert torch.equal(out.sequences, base.generate(ids, max_new_tokens=32))
        tokens, passes = tokens + out.stats.new_tokens, passes + out.stats.passes
    assert tokens / passes > 1.5
    text, tokens_per_pass = decode(base, head, ids, 32)
    assert torch.equal(text, out.sequences)
    assert tokens_per_pass == pytest.approx(out.stats.tokens_per_pass, rel=0.07)


@pytest.mark.hub
def test_the_readmes_example_runs():
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    names = {}
    exec(code, names)
    assert names["handle"].stats.tokens_per_pass > 1


def test_the_wheel_holds_both_packages_and_the_head(tmp_path):
    pytest.importorskip("hatchling")
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        sizes = {entry.filename: entry.file_size for entry in wheel.infolist()}
        record = json.loads(wheel.read(f"{FOLDER}/training.json"))
    assert {name.split("/")[0] for name in sizes if ".dist-info" not in name} == {
        "mtp",
        "mtp_kernels",
    }
    assert 8e6 < sum(size for name, size in sizes.items() if name.startswith(FOLDER)) < 10e6
    assert record["command"].startswith(f"mtp train {tiny.REAL_MODEL} ")
