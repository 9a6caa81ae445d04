import json

import pytest

from mtp.data.chat import encode_prompt
from mtp.evaluate.prompts import Prompt, batches, read_prompts, sample
from tests import tiny

MT_BENCH = [
    "writing",
    "roleplay",
    "reasoning",
    "math",
    "coding",
    "extraction",
    "stem",
    "humanities",
]


def saved(tmp_path, rows):
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return read_prompts(tmp_path / "a.jsonl")


def prompts(categories):
    turns = [({"role": "user", "content": "x" * n},) for n in range(len(categories) + 1)]
    return [Prompt(n, category, turns[n]) for n, category in enumerate(categories, start=1)]


def test_the_sample_is_evenly_spaced_and_small_categories_give_up_their_share():
    pool = prompts("a" * 12 + "b" + "c" * 6)
    assert [p.number for p in sample(pool, 7)] == [1, 13, 14, 5, 16, 9, 18]
    assert sorted(p.number for p in sample(pool, 99)) == list(range(1, 20))


def test_mt_bench_is_one_task_only_beside_others(tmp_path):
    rows = [{"category": category, "turns": ["a", "b"]} for category in [*MT_BENCH, "qa"]]
    assert [p.category for p in saved(tmp_path, rows)] == ["conversation"] * 8 + ["qa"]
    assert [p.category for p in saved(tmp_path, rows[:8])] == MT_BENCH
    assert [p.category for p in saved(tmp_path, rows[7:])] == ["humanities", "qa"]


@pytest.mark.parametrize(
    ("roles", "kept"), [("uu", 2), ("sua", 2), ("uaua", 3), ("uuau", 4), ("uata", 3)]
)
def test_a_conversation_ends_at_its_question(tmp_path, roles, kept):
    names = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
    messages = [{"role": names[role], "content": str(n)} for n, role in enumerate(roles)]
    (prompt,) = saved(tmp_path, [{"messages": messages}])
    assert list(prompt.messages) == messages[:kept]


@pytest.mark.parametrize("name", ["turns", "prompt"])
def test_of_turns_without_answers_the_first_is_the_prompt(tmp_path, name):
    (prompt,) = saved(tmp_path, [{name: ["a", "b"], "system": "s", "category": "x"}])
    assert [message["content"] for message in prompt.messages] == ["s", "a"]


def test_a_conversation_needs_a_question(tmp_path):
    (tmp_path / "a.jsonl").write_text('\n"a"\n\n[{"role": "system", "content": "b"}]')
    with pytest.raises(ValueError, match="line 4, has no user's turn"):
        read_prompts(tmp_path / "a.jsonl")


def test_batches_keep_to_a_category_while_they_can():
    with pytest.warns(UserWarning, match="left out: 8|only 1 of 2") as caught:
        made = batches(prompts("abaabcda"), tiny.byte_tokenizer(), 2, raw=True, longest=7)
    assert len(caught) == 2
    expected = [("a", (1, 3)), ("b", (2, 5)), ("mixed", (4, 6)), ("mixed", (7,))]
    assert [(batch.category, batch.numbers) for batch in made] == expected
    assert all(tuple(map(len, batch.rows)) == batch.numbers for batch in made)


def test_a_template_that_refuses_a_role_is_explained():
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = "{{ raise_exception('No system role') }}"
    with pytest.raises(ValueError, match=r"refuses the turns system \(No system role"):
        encode_prompt(tokenizer, [{"role": "system", "content": "a"}])


def test_tools_reach_the_template(tmp_path):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = "{{ tools[0].name }}{{ messages[0].content }}"
    (batch,) = batches(saved(tmp_path, [{"prompt": "?", "tools": [{"name": "add"}]}]), tokenizer)
    assert tokenizer.decode(batch.rows[0]) == "add?"


def test_only_the_start_of_a_prompt_past_the_limit_is_tokenised(monkeypatch):
    tokenizer, sizes = tiny.byte_tokenizer(), []
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda t, **o: sizes.append(len(t)) or encode(t, **o))

    def tokens(text, limit):
        return encode_prompt(tokenizer, [{"role": "user", "content": text}], raw=True, limit=limit)

    assert tokens("a" * 10**6, 100) is None
    assert sum(sizes) < 2000
    assert tokens("a" * 101, 100) is None
    assert tokens("a" * 100, 100) == encode("a" * 100)
    tokenizer.add_tokens(["a" * 50])
    assert len(tokens("a" * 5000, 100)) == 100
