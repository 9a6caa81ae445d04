import json

import pytest
import torch
from torch.testing import assert_close

from mtp.data.records import record_from
from mtp.data.sources import read_data
from mtp.train.corpus import jobs
from mtp.train.corpus.encoding import Encoder
from mtp.train.objective.loss import distillation_loss
from mtp.train.recipe import Recipe
from mtp.train.start import new_head
from tests import tiny
from tests.train.runs import (
    CPU,
    shards,
    short_model,
    stored_texts,
    train_tiny,
    weights,
    write_lines,
)

pytestmark = pytest.mark.usefixtures("no_plot")

TOKENIZER = tiny.byte_tokenizer()


def turns(*contents):
    roles = ["user", "assistant"] * len(contents)
    return [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]


def shown(record, tokenizer=TOKENIZER, context=64):
    """Return each row, with what is to be learned in brackets, and ? if it awaits an answer."""
    rows = []
    for text in Encoder(tokenizer, context).encode(record_from(record, "here")):
        pieces = zip(tokenizer.batch_decode([[t] for t in text.tokens]), text.written, strict=True)
        row = "".join(f"[{piece}]" if written else piece for piece, written in pieces)
        rows.append(row.replace("][", "") + "?" * text.awaits_answer)
    return rows


def test_only_answers_and_plain_text_are_to_be_learned():
    assert shown(turns("a", "a", "u", "bc")) == [
        "<turn>ua</s><turn>a[a</s>]<turn>uu</s><turn>a[bc</s>]"
    ]
    assert shown(turns("a", "b", "c")) == ["<turn>ua</s><turn>a[b</s>]<turn>uc</s><turn>a?"]
    assert shown({"turns": ["one", "two"]}) == ["<turn>uone</s><turn>a?"]
    assert shown(turns("text") + turns("q")) == ["<turn>utext</s><turn>uq</s><turn>a?"]
    assert shown(turns("a", "")) == ["<turn>ua</s><turn>a?"]
    assert shown("abcdefghijk", context=8) == ["[abcdefgh]", "[ijk]"]
    assert shown(turns("a", "bcdefg"), context=8) == ["<turn>ua</s><turn>a[bc]"]
    assert shown(turns("too long a prompt"), context=32) == []
    assert shown(turns("ab", "cd"), tiny.byte_tokenizer(chat=False)) == ["ab\n\n[cd]"]


def test_a_template_that_trims_answers_and_cuts_their_reasoning():
    tokenizer = tiny.byte_tokenizer()
    template = tokenizer.chat_template
    tokenizer.chat_template = template.replace("m.content", "m.content.split('|')[-1] | trim")
    assert shown(turns("q", "hmm| yes \n"), tokenizer) == ["<turn>uq</s><turn>a[yes</s>]"]
    tokenizer.chat_template = "{{ raise_exception('roles must alternate') }}"
    with pytest.raises(ValueError, match=r"must alternate.*starts 'q'"):
        shown(turns("q", "a"), tokenizer)


def test_padding_and_batching_change_no_answer_and_no_state(tmp_path):
    base = short_model(eos_token_id=list(range(2, 260, 12)))
    prompts = [{"prompt": "Why"[: 1 + n % 3] + "?" * n} for n in range(12)]
    data = write_lines(tmp_path / "data.jsonl", [*prompts, turns("q", "a"), "plain text"])
    train_tiny(tmp_path / "head", base, data=(data,), tokens=None, epochs=1)
    texts, answers = stored_texts(tmp_path / "head"), []
    assert len(texts) == 14
    for text in texts:
        states = base.model(text.tokens[None]).last_hidden_state[0]
        assert_close(text.hidden, states, atol=1e-3, rtol=2**-7)
        if "<turn>uW" in TOKENIZER.decode(text.tokens):
            alone = base.generate(text.tokens[None, ~text.written], max_new_tokens=32)[0]
            assert torch.equal(text.tokens, alone)
            answers.append(int(text.written.sum()))
    assert len(answers) == 12
    assert min(answers) < max(answers)


def test_a_position_carries_loss_exactly_when_the_token_two_on_is_in_an_answer(tmp_path):
    base = short_model()
    data = write_lines(tmp_path / "data.jsonl", [turns("a rather long question", "yes")] * 2)
    train_tiny(tmp_path / "head", base, data=(data,), epochs=1)
    rows, head = shards(tmp_path / "head")[0].read(0, 1, CPU), new_head(base).requires_grad_(True)
    outputs, norm = [], head.apply_final_norm

    def keep(x):
        outputs.append(norm(x))
        outputs[-1].retain_grad()
        return outputs[-1]

    head.apply_final_norm, project = keep, head.layers[0].project
    # The loss of later drafts mustn't reach the first.
    head.layers[0].project = lambda embeds, hidden, *rest: project(embeds, hidden.detach(), *rest)
    positions = torch.arange(rows.tokens.shape[1])[None]
    distillation_loss(
        head, rows, positions, torch.arange(50), Recipe(), torch.Generator()
    ).backward()
    # Entry t holds state t and token t + 1, and predicts token t + 2.
    entries = head(rows.tokens[:, 1:], rows.hidden[:, :-1])[0]
    with_loss = outputs[0][outputs[0].grad.any(-1)]
    places = torch.cdist(with_loss, entries).argmin(-1).sort().values
    assert TOKENIZER.decode(rows.tokens[0, places + 2]) == "yes</s>"


def test_a_fault_in_the_data_loses_no_shard_and_changed_records_are_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "DATA_SHARD_TOKENS", 40)
    folder, path = tmp_path / "head", tmp_path / "data.jsonl"
    with pytest.raises(FileNotFoundError, match="does not exist"):
        train_tiny(folder, data=(str(tmp_path / "typo.jsonl"),))
    lines = [f"this is the text number {number}" for number in range(6)]
    with pytest.raises(ValueError, match="line 5"):
        train_tiny(folder, data=(write_lines(path, [*lines[:4], {"wrong": 1}]),))
    written = shards(folder)[0].path.stat().st_mtime_ns
    lines[3] = lines[3].upper()
    with pytest.warns(UserWarning, match="skipped 1 of 7"):
        train_tiny(folder, data=(write_lines(path, [*lines, turns("x" * 99)]),))
    assert shards(folder)[0].path.stat().st_mtime_ns == written
    assert [TOKENIZER.decode(text.tokens) for text in stored_texts(folder)] == lines


def test_data_is_read_only_as_far_as_needed(tmp_path):
    data = write_lines(tmp_path / "data.jsonl", [*["abcde" * 10] * 30, {"wrong": 1}])
    record = train_tiny(tmp_path / "head", data=(data,), tokens=1000)
    assert record["corpus_tokens"] == 1000
    assert record["data"] == {"used": 20, "held_out": 3, "records": None}
    with pytest.raises(ValueError, match="too little text"):
        train_tiny(tmp_path / "other", data=(write_lines(tmp_path / "one.jsonl", ["alone"]),))


def test_a_deadline_holds_while_the_base_answers(tmp_path, clock):
    base = short_model()
    base.model.embed_tokens.register_forward_hook(lambda _, x, __: clock.spend(x[0].numel() / 100))
    data, started = write_lines(tmp_path / "data.jsonl", [{"prompt": "Why?"}] * 500), clock.now
    train_tiny(tmp_path / "head", base, data=(data,), tokens=None, deadline=started + 100)
    assert 20 < clock.now - started < 55
    assert len(stored_texts(tmp_path / "head")) > 20


def test_sources_take_turns_and_a_plain_file_is_running_text(tmp_path):
    (tmp_path / "a.txt").write_text("one\n\ntwo")
    (tmp_path / "b.csv").write_text("prompt\nthree\nfour\n")
    records = read_data([str(tmp_path / "b.csv"), str(tmp_path / "a.txt")])
    assert [r.text or r.messages[0]["content"] for r in records] == ["three", "one\n\ntwo", "four"]


def test_text_of_a_single_token_gives_a_finite_head(tmp_path):
    data = write_lines(tmp_path / "data.jsonl", ["a" * 60] * 40)
    train_tiny(tmp_path / "head", data=(data,), epochs=1)
    assert all(weight.isfinite().all() for weight in weights(tmp_path / "head").values())


def test_data_sets(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    rows = {name: [{"messages": turns(name, "answer")}] for name in ("train", "test")}
    splits = datasets.DatasetDict({name: datasets.Dataset.from_list(rows[name]) for name in rows})
    splits.save_to_disk(tmp_path / "saved")
    splits["test"].to_parquet(tmp_path / "one.parquet")
    (tmp_path / "repository").mkdir()
    for name in rows:
        (tmp_path / f"repository/{name}.jsonl").write_text(json.dumps(rows[name][0]))
    for source, split in [
        ("saved", "train"),
        ("saved/test", "test"),
        ("one.parquet", "test"),
        ("repository", "train"),
        ("repository:default@test", "test"),
    ]:
        (record,) = read_data([f"{tmp_path}/{source}"])
        assert list(record.messages) == rows[split][0]["messages"]
    with pytest.raises(ValueError, match="no split 'dev', only train, test"):
        list(read_data([f"{tmp_path}/saved@dev"]))


TOOL_TEMPLATE = (
    "{% for tool in tools or [] %}({{ tool.name }}){% endfor %}"
    "{% for m in messages %}<turn>{{ m.role[0] }}"
    "{% if m.reasoning_content and 'user' not in messages[loop.index:] | map(attribute='role') %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{% if m.tool_calls %}{% for c in m.tool_calls %}{{ c.function.name }}"
    "{{ c.function.arguments.x }}{% endfor %}{% else %}{{ m.content }}{% endif %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<turn>a{% endif %}"
)


def test_tools_calls_and_reasoning_reach_the_template_and_are_learned():
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = TOOL_TEMPLATE
    calls = [{"function": {"name": "f", "arguments": '{"x": 1}'}}]
    messages = [
        {"role": "user", "content": "q"},
        {"role": "assistant", "content": "unshown", "tool_calls": calls, "reasoning_content": "r"},
        {"role": "tool", "content": "2"},
        {"role": "assistant", "content": "two", "reasoning_content": "s"},
        {"role": "user", "content": "ok"},
    ]

    def row(count):
        (text,) = shown({"messages": messages[:count], "tools": [{"name": "f"}]}, tokenizer, 200)
        return text.replace("<turn>", "|").replace("<think>", "{").replace("</think>", "}")

    assert row(3) == "(f)|uq</s>|a[{r}f1</s>]|t2</s>|a?"
    assert row(4) == "(f)|uq</s>|a[{r}f1</s>]|t2</s>|a[{s}two</s>]"
    assert row(5) == "(f)|uq</s>|a[f1</s>]|t2</s>|a[two</s>]|uok</s>|a?"


@pytest.mark.parametrize(
    ("name", "spell"),
    [
        ("a.txt", str),
        ("a.jsonl", json.dumps),
        ("a.json", lambda text: json.dumps([turns("q", text)] * 30)),
    ],
)
def test_only_what_is_used_of_a_long_text_is_tokenised(tmp_path, monkeypatch, name, spell):
    tokenizer, sizes = tiny.byte_tokenizer(), []
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda t, **o: sizes.append(len(t)) or encode(t, **o))
    (tmp_path / name).write_text(spell(("some words " * 900 + "\n") * 30))
    records = read_data([str(tmp_path / name)])
    (job,) = jobs.data_jobs(None, Encoder(tokenizer, 64), records, 1000, 0)
    assert job.tokens == 1024
    assert sum(sizes) < 50_000


def test_spare_time_goes_into_further_answers_but_not_to_held_out_prompts(tmp_path, clock):
    data = (write_lines(tmp_path / "data.jsonl", [{"prompt": f"Why {n}?"} for n in range(10)]),)
    options = {"data": data, "tokens": None, "epochs": 1}
    record = train_tiny(tmp_path / "head", deadline=clock.now + 100, **options)
    assert record["data"] == {"used": 10, "held_out": 2, "records": 10}
    first, further = shards(tmp_path / "head")
    assert first.records()[first.first_held_out :].tolist() == [1, 8]
    assert sorted(further.records().tolist()) == sorted([0, *range(2, 8), 9] * jobs.FURTHER_ANSWERS)
    assert len({tuple(text.tokens.tolist()) for text in stored_texts(tmp_path / "head")}) > 50


@pytest.mark.parametrize("sources", [2, 3, 4, 5, 8])
def test_every_source_has_texts_held_out(tmp_path, sources):
    records = [{"prompt": f"Why {n}?"} for n in range(64 // sources)]
    data = [write_lines(tmp_path / f"{n}.jsonl", records) for n in range(sources)]
    train_tiny(tmp_path / "head", data=tuple(data), tokens=None, epochs=1)
    (shard,) = shards(tmp_path / "head")
    held_out = shard.records()[shard.first_held_out :] % sources
    assert set(held_out.tolist()) == set(range(sources))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "id,prompt,answer\n1,a,\n2,,x\n3\n4,b,\n"),
        ("a.jsonl", '"a"\n\n{"prompt": null}\n{"messages": []}\n" "\nnull\n{"text": "b"}\n'),
    ],
)
def test_blank_records_are_skipped_with_one_warning(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.warns(UserWarning, match="line 3, has no text") as caught:
        records = list(read_data([str(tmp_path / name)]))
    assert [r.text or r.messages[0]["content"] for r in records] == ["a", "b"]
    assert len(caught) == 1


@pytest.mark.filterwarnings("ignore:.*has no text")
@pytest.mark.parametrize(
    ("records", "message"),
    [([{"text": "", "body": "a"}], "every record"), (["a", {"body": "b"}], "fill one of")],
)
def test_text_under_another_name_is_no_blank(tmp_path, records, message):
    with pytest.raises(ValueError, match=message):
        list(read_data([write_lines(tmp_path / "a.jsonl", records)]))


def test_a_run_knows_its_data_and_its_first_head_in_another_place(tmp_path):
    (old := tmp_path / "old").mkdir()
    tiny.guessable_model()[1].save_pretrained(old / "first")
    write_lines(old / "a.jsonl", ["Some text to learn. " * 3] * 40)

    def run(folder, name):
        places = {"data": (str(folder / name),), "init": str(folder / "first")}
        return train_tiny(tmp_path / "head", epochs=1, **places)

    assert run(old, "a.jsonl")["steps"]
    new = old.rename(tmp_path / "new")
    (new / "a.jsonl").rename(new / "b.jsonl")
    write_lines(new / "a.jsonl", ["More text to learn. " * 3] * 40)
    with pytest.raises(FileExistsError, match="with --data"):
        run(new, "a.jsonl")
    assert run(new, "b.jsonl") is None  # It is the finished run.
    tiny.edit_json(tmp_path / "head/run/run.json", fingerprints={})  # as in an earlier release
    assert run(new.rename(old), "b.jsonl") is None
