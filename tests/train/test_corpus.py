import json
import math
import random
import re

import pytest
import torch
from torch.testing import assert_close

from mtp.target.fused import FusedTarget
from mtp.train.corpus import local
from mtp.train.corpus.dialogue import Dialogues
from mtp.train.corpus.jobs import own_text, scripted_jobs
from mtp.train.corpus.loader import Loader
from mtp.train.corpus.local import CACHE_SHARE, LocalGenerator
from mtp.train.corpus.shards import Shard, Text, write_shard
from mtp.train.recipe import Recipe
from tests import tiny
from tests.train.runs import CPU


def write(base, tokenizer, seed=0, length=160):
    generator = LocalGenerator(base)
    (job,) = scripted_jobs(generator, Dialogues(tokenizer, generator.end_ids), [(4, length)], seed)
    texts = job.write(math.inf)
    tokens, written = (torch.tensor([vars(t)[key] for t in texts]) for key in ("tokens", "written"))
    return tokens, written, torch.stack([text.hidden for text in texts]).float()


@pytest.mark.parametrize("chat", [True, False])
def test_keeps_the_bases_states_and_its_own_choices(chat):
    base, tokenizer = tiny.guessable_model(eos_token_id=2)[0], tiny.byte_tokenizer(chat)
    tokens, written, hidden = write(base, tokenizer)
    assert_close(hidden, base.model(tokens).last_hidden_state, atol=1e-3, rtol=2**-7)
    likely = base(tokens).logits[:, :-1].topk(100).indices
    assert (likely == tokens[:, 1:, None]).any(-1)[written[:, 1:]].all()
    assert 0.2 < written.float().mean() < 1
    assert len(tokens.unique(dim=0)) == 4
    given = [tokenizer.decode(t[~w]) for t, w in zip(tokens, written, strict=True)]
    assert all(text.startswith("<turn>u" if chat else "<s>") for text in given)
    assert any("</s><turn>a" in text for text in given) == chat


def test_scripts_fill_every_field_and_cover_each_kind_of_text():
    tokenizer = tiny.byte_tokenizer()
    dialogues, (stop,) = Dialogues(tokenizer, frozenset([2])), tokenizer.encode(".")[-1:]
    text = ""
    for seed in range(400):
        script, tokens = dialogues.script(random.Random(seed), 256), []
        for _ in range(512):
            wanted = script.send(tokens[-1] if tokens else None)
            tokens.append(wanted if isinstance(wanted, int) else stop)
        text += tokenizer.decode(tokens) + "\n"
    assert not re.search(r"\{\w+\}", text)
    tools = [json.loads(tool) for tool in re.findall(r'\{"name".*\}{4}', text)]
    assert {tool["parameters"]["type"] for tool in tools} == {"object"}
    for kind in (
        "```python",
        "JSON object",
        "Summarize",
        r"[\u0430-\u044f]",
        r"[\u4e00-\u9fff]",
        "¿",
    ):
        assert re.search(kind, text), kind


def test_the_seed_decides_the_text():
    base, tokenizer = tiny.guessable_model()[0], tiny.byte_tokenizer()
    first, again, other = (write(base, tokenizer, seed, length=32)[0] for seed in [0, 0, 1])
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_a_batch_is_split_until_its_cache_fits(monkeypatch):
    base, batches = tiny.guessable_model()[0], set()
    base.model.embed_tokens.register_forward_hook(lambda _, ids, __: batches.add(len(ids[0])))
    row = 32 * 2 * 2 * 32 * 4  # tokens, layers, keys and values, channels, bytes
    monkeypatch.setattr(local, "free_bytes", lambda *_: 3 * row / CACHE_SHARE)
    tokens, *_ = write(base, tiny.byte_tokenizer(), length=32)
    assert (len(tokens), max(batches)) == (4, 2)


@pytest.mark.parametrize("template", ["{{ messages[-1].content }}", "{{ raise_exception('no') }}"])
def test_names_a_template_for_single_turns(template):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = template
    with pytest.raises(ValueError, match="three turns"):
        write(tiny.guessable_model()[0], tokenizer)


def test_names_a_base_that_overflows():
    base, _ = tiny.guessable_model()
    base.model.norm.weight.data.fill_(torch.inf)
    with pytest.raises(FloatingPointError, match="bfloat16"):
        write(base, tiny.byte_tokenizer())
    with pytest.raises(FloatingPointError, match="bfloat16"):
        LocalGenerator(base).signature()


def test_each_text_is_held_out_or_comes_once_in_each_epoch(tmp_path, monkeypatch):
    rng, shards = random.Random(0), []
    for index in range(8):
        lengths = [rng.randint(3, 400) for _ in range(20)]
        numbered = enumerate(lengths, 20 * index)
        texts = [
            Text([number] * n, [True] * n, torch.ones(n, 1), is_held_out=number % 7 == 0)
            for number, n in numbered
        ]
        write_shard(tmp_path / str(index), texts, with_states=True)
        shards.append(Shard(tmp_path / str(index)))
    loader = Loader(shards, Recipe(), 0, CPU)

    def numbers(all_rows):
        assert all(rows.written.sum() <= Recipe().microbatch_tokens for rows in all_rows)
        return [number for rows in all_rows for number in rows.tokens[:, 0].tolist()]

    second, first = (
        numbers([loader.training(epoch * len(loader) + i) for i in range(len(loader))])
        for epoch in (1, 0)
    )
    held_out = numbers(loader.held_out())
    assert sorted(held_out) == list(range(0, 160, 7))
    assert not loader.token_counts(160)[::7].any()
    assert first != second
    assert sorted(first + held_out) == sorted(second + held_out) == list(range(160))


def test_the_fused_target_writes_what_the_bases_own_forward_does(monkeypatch):
    base, passes, verify = (
        tiny.guessable_model(max_position_embeddings=48)[0],
        [],
        FusedTarget.forward,
    )
    monkeypatch.setattr(FusedTarget, "forward", lambda *a: passes.append(1) or verify(*a))
    fused = list(own_text(base, tiny.byte_tokenizer(), 200))
    assert len(passes) > 40
    base.model.norm.register_forward_hook(lambda *_: None)  # The fused target honours no hook.
    passes.clear()
    for ours, theirs in zip(fused, own_text(base, tiny.byte_tokenizer(), 200), strict=True):
        assert (ours.tokens, ours.written) == (theirs.tokens, theirs.written)
        assert_close(ours.hidden, theirs.hidden, atol=1e-3, rtol=2**-7)
    assert not passes


def test_a_bf16_bases_corpus_is_close_to_fp32s_and_is_rounded_where_that_pays():
    pytest.importorskip("numba")
    from mtp_kernels.cpu_ops.processor import MULTIPLIES_BF16

    base = tiny.guessable_model()[0].bfloat16()
    tokens, _, hidden = write(base, tiny.byte_tokenizer(), length=64)
    exact = base.float().model(tokens).last_hidden_state
    assert (hidden - exact).norm() < 0.02 * exact.norm()
    differing = (hidden != exact.bfloat16()).float().mean()
    assert differing > 0.1 if MULTIPLIES_BF16 else differing < 0.02


def test_answers_have_the_models_repetition_penalty():
    base, prompts = tiny.guessable_model()[0], [[7, 8, 9], [9] * 7]
    plain = [base.generate(torch.tensor([p]), max_new_tokens=30)[0].tolist() for p in prompts]
    base.generation_config.repetition_penalty = 1.5
    expected = [base.generate(torch.tensor([p]), max_new_tokens=30)[0].tolist() for p in prompts]
    texts = [Text(prompt, [False] * len(prompt)) for prompt in prompts]
    answers = LocalGenerator(base).answer(texts, 30, 0.0, 0, math.inf)
    assert [text.tokens for text in answers] == expected != plain
