"""Seeded combinations of models, batches and options, each against `base.generate`."""

import random
from collections import Counter
from functools import cache

import pytest
import torch
from torch.testing import assert_close
from transformers import LogitsProcessor, LogitsProcessorList, StoppingCriteria

import mtp
from mtp.engine.sequence import Sequence
from tests import bases, tiny

WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = [
    ("llama", {}),
    ("gpt2", {}),
    ("mistral", {"sliding_window": 6}),
    ("gemma3_text", WINDOWS),
    ("qwen2", {}),
    ("qwen3", WINDOWS | {"use_sliding_window": True}),
    ("ernie4_5", {}),
    ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    ("qwen3_5_text", bases.QWEN_HYBRID),
]


@cache
def model(family, attention, target):
    name, settings = FAMILIES[family]
    base, head = tiny.guessable_model(name, attention, **settings)
    return bases.on_target(target, base), head


def padded(lengths, seed=0):
    ids = tiny.random_ids(len(lengths), max(lengths), seed=seed)
    mask = torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]
    return {"input_ids": ids * mask, "attention_mask": mask.long()}


class Meddler(LogitsProcessor):
    """Keeps a state, treats rows differently and draws random numbers, so it can't be forecast."""

    def __init__(self):
        self.calls = []

    def __call__(self, input_ids, scores):
        self.calls.append((input_ids.clone(), scores.clone()))
        row = len(self.calls) % len(scores)
        scores[row, scores[row].argmax()] -= torch.rand(()) * 0.5
        return scores


class StopsEachRowLater(StoppingCriteria):
    def __init__(self):
        self.calls = []

    def __call__(self, input_ids, scores):
        self.calls.append(input_ids.clone())
        return torch.arange(len(input_ids)) * 4 + 5 == len(self.calls)


def random_options(rng):
    choices = [
        {"do_sample": True, "temperature": 0.1, "top_k": rng.choice([0, 5])},
        {"do_sample": True, "temperature": 0.15, "top_p": 0.8, "num_return_sequences": 2},
        {"do_sample": True, "temperature": 0.2, "min_p": 0.3},
        {"repetition_penalty": 1.3},
        {"no_repeat_ngram_size": 2},
        {"min_new_tokens": 6},
        {"use_cache": False},
        {"cache_implementation": "static"},
        *[{"eos_token_id": rng.sample(range(3, tiny.VOCAB), 12)}] * 3,
        *[{"return_dict_in_generate": True, "output_scores": True, "output_logits": True}] * 2,
    ]
    options = {"max_new_tokens": rng.choice([1, 2, 18, 24, 40]), "pad_token_id": 0}
    for choice in rng.sample(choices, rng.randint(0, 4)):
        options |= choice
    return options


def cache_of(output):
    return output.get("cache") or output.get("past_key_values")


def contents(layer, mask):
    if not hasattr(layer, "keys"):
        return layer.conv_states, layer.recurrent_states
    length = int(layer.get_seq_length())
    entries = torch.stack([layer.keys, layer.values])[..., :length, :]
    return length, entries * mask[:, None, -entries.shape[-2] :, None]


@pytest.mark.filterwarnings("ignore:.*can't roll a recurrent state back")
@pytest.mark.parametrize("seed", range(90))
def test_everything_is_as_in_plain_decoding(seed, monkeypatch):
    rng = random.Random(seed)
    base, head = model(
        seed % len(FAMILIES),
        rng.choice(["sdpa", "eager"]),
        rng.choice(["fused", "fused", "general"]),
    )
    head.set_draft_vocab(rng.choice([None, None, None, range(0, tiny.VOCAB, 2), [0]]))
    inputs = padded([rng.choice([1, 4, 9, 30]) for _ in range(rng.choice([1, 2, 3, 5]))], seed)
    if rng.random() < 0.2:  # A hole, as between the turns of a padded batch.
        inputs["attention_mask"][0, -3:-2] = 0
    options, meddles, stops = random_options(rng), rng.random() < 0.3, rng.random() < 0.3
    size = {rng.choice(["num_draft_tokens", "tree_size"]): rng.choice(["auto", 1, 3, 7, 20])}
    drafting = mtp.decoder(head if rng.random() < 0.9 else None, lookup=rng.random() < 0.7, **size)
    if rng.random() < 0.3:
        monkeypatch.setattr("mtp.engine.engine.runtime_for", lambda _: bases.graphed_runtime())

    def run(**more):
        processor, criterion = Meddler(), StopsEachRowLater()
        torch.manual_seed(seed)
        output = base.generate(
            **inputs,
            **options,
            logits_processor=LogitsProcessorList([processor] * meddles),
            stopping_criteria=[criterion] * stops,
            **more,
        )
        return output, [processor.calls, criterion.calls, torch.get_rng_state()]

    (expected, expected_calls), (output, calls) = run(), run(custom_generate=drafting)
    assert type(output) is type(expected)
    assert_close(calls, expected_calls, atol=1e-4, rtol=1e-4)
    if torch.is_tensor(expected):
        assert output.tolist() == expected.tolist()
        return
    assert output.keys() == expected.keys()
    for name in ("sequences", "scores", "logits"):
        assert_close(output[name], expected[name], atol=1e-4, rtol=1e-4)
    if cache_of(expected) is not None:
        new = expected.sequences.shape[1] - inputs["input_ids"].shape[1]
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, new - 1), value=1)
        mask = mask.repeat_interleave(options.get("num_return_sequences", 1), 0)
        for ours, plain in zip(cache_of(output).layers, cache_of(expected).layers, strict=True):
            assert type(ours) is type(plain)
            assert_close(contents(ours, mask), contents(plain, mask), atol=1e-4, rtol=1e-4)


def chi_square(base, sequences, prompt, temperature, top_k):
    """Compare the counts of the first three new tokens with the base's exact probabilities."""
    texts, probabilities = prompt, torch.ones(1)
    for _ in range(3):
        with torch.no_grad():
            logits, tokens = base(texts).logits[:, -1].topk(top_k)
        texts = torch.cat([texts.repeat_interleave(top_k, 0), tokens.view(-1, 1)], 1)
        probabilities = (probabilities[:, None] * (logits / temperature).softmax(-1)).flatten()
    counts = Counter(map(tuple, sequences[:, : texts.shape[1]].tolist()))
    observed = torch.tensor([counts[tuple(text)] for text in texts.tolist()])
    assert observed.sum() == len(sequences)
    expected = probabilities * len(sequences)
    return float(((observed - expected) ** 2 / expected).sum())


@pytest.mark.parametrize("size", ["num_draft_tokens", "tree_size"])
@pytest.mark.parametrize("rule", ["ours", "any-possible-draft"])
def test_sampled_tokens_have_the_bases_joint_distribution(rule, size, monkeypatch):
    base, head = tiny.guessable_model()
    prompt, options = tiny.random_ids(1, 4), {"temperature": 0.5, "top_k": 2}
    if rule != "ours":

        def favour_drafts(row, tree, output, take_pass=Sequence.take_pass):
            logits = output.logits.clone()
            for node in tree:
                possible = logits[node.index].topk(2).indices.tolist()
                logits[node.index, [t for t in node.children if t in possible][:1]] = 1e3
            take_pass(row, tree, output._replace(logits=logits))

        monkeypatch.setattr(Sequence, "take_pass", favour_drafts)
    torch.manual_seed(0)
    many = {"do_sample": True, "num_return_sequences": 500, "max_new_tokens": 4}
    out = mtp.generate(base, head, prompt, **{size: 4}, **many, **options)
    assert sum(out.stats.accepted) > 200
    statistic = chi_square(base, out.sequences, prompt, **options)
    assert (statistic < 24.3) == (rule == "ours")  # p = 0.001 with 7 degrees of freedom
