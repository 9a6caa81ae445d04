import json
import shutil

import pytest
import torch

import mtp
from mtp.cli import evaluation
from mtp.cli.answer import encode_prompt
from mtp.cli.main import main
from mtp.evaluate import methods
from tests import reference, tiny

ODD = "[/b] $\\x$ \x1b[2J"
PROMPTS = [("a", "One, two, one, two"), (ODD, "Hi"), ("a", "Why?"), (ODD, "abc abc abc")]


@pytest.fixture
def evaluate(tmp_path):
    lines = (json.dumps({"category": category, "prompt": text}) for category, text in PROMPTS)
    (tmp_path / "prompts.jsonl").write_text("\n".join(lines))

    def run(*words, status=0):
        files = ["--prompts", tmp_path / "prompts.jsonl", "--json", tmp_path / "out" / "a.json"]
        assert main(["eval", *map(str, [*words, *files]), "--max-new-tokens", "16"]) == status
        return json.loads(files[-1].read_text())

    return run


@pytest.fixture
def ernie(tmp_path):
    """A native checkpoint whose head mostly repeats its token, as the base often does."""
    tensors = tiny.save_ernie(tmp_path / "ernie")
    tensors["model.mtp_linear_proj.0.weight"] += 0.5 * torch.eye(tiny.HIDDEN, 2 * tiny.HIDDEN)
    tensors["model.embed_tokens.weight"] *= 2.5
    tiny.write_tensors(tmp_path / "ernie", tensors)
    tiny.byte_tokenizer().save_pretrained(tmp_path / "ernie")
    return [tmp_path / "ernie", "--device", "cpu"], tensors


def test_a_tree_of_a_given_size(guessable, evaluate):
    figures = evaluate(*guessable, "--methods", "plain,tree:1,tree:12")["overall"]["methods"]
    assert figures["tree:12"]["differing_prompts"] == []
    assert len(figures["tree:1"]["drafted"]) == 1 < len(figures["tree:12"]["drafted"])


@pytest.mark.filterwarnings("error:constrained_layout")
def test_every_figure_matches_a_direct_call(guessable, evaluate, tmp_path, capsys):
    names = "plain,ours,ours:0,head:2,lookup:2,lookup:4:1,use_mtp"
    more = ["--assistant", guessable[0], "--plot", tmp_path / "a.png"]
    report = evaluate(*guessable, "--methods", names, *more)
    figures = report["overall"]["methods"]

    base, tokenizer = tiny.load_base(guessable[0]), tiny.byte_tokenizer()
    head, passes, accepted = mtp.load_head(base, guessable[2]), 0, 0
    for run, (category, text) in zip(report["runs"], PROMPTS, strict=True):
        ids = encode_prompt(tokenizer, text)
        out = mtp.generate(base, head, ids, 2, lookup=False, max_new_tokens=16)
        assert run["category"] == category
        assert run["trials"]["plain"]["texts"] == out.sequences[:, ids.shape[1] :].tolist()
        assert all(0 < t["first_token_seconds"] < t["seconds"] for t in run["trials"].values())
        passes, accepted = passes + out.stats.passes, accepted + out.stats.accepted[1]
    assert figures["head:2"]["tokens_per_pass"] == pytest.approx(64 / passes)
    assert figures["head:2"]["accepted"][1] == accepted > 0
    assert figures["plain"]["tokens_per_pass"] == figures["ours:0"]["tokens_per_pass"] == 1
    assert figures["assistant"]["tokens_per_pass"] > 1.5
    assert all(figures[name]["differing_prompts"] == [] for name in figures if name != "plain")
    assert list(report["skipped"]) == ["use_mtp"]
    assert (report["format_version"], report["complete"]) == (1, True)
    assert report["environment"]["versions"]["torch"] in torch.__version__

    out = capsys.readouterr().out
    assert ODD.replace("\x1b", "\N{REPLACEMENT CHARACTER}") in out
    assert "the best of 2 settings" in out
    assert "times as fast as ours:0. After the first token: " in out
    assert "use_mtp can't run: " in out
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_use_mtp_drafts_as_our_head_does(ernie, evaluate):
    report = evaluate(*ernie[0], "--methods", "plain,head:1,use_mtp")
    if not hasattr(tiny.load_base(ernie[0][0]).config, "num_mtp_layers"):
        assert "use_mtp" in report["skipped"]  # Older transformers can't read ERNIE's head.
        return
    ours, peer = (report["overall"]["methods"][name] for name in ("head:1", "use_mtp"))
    assert 1.1 < peer["tokens_per_pass"] == pytest.approx(ours["tokens_per_pass"])
    assert 0 < ours["accepted"][0] < ours["drafted"][0]
    assert peer["differing_prompts"] == []


def test_each_convention_drafts_as_the_reference_does(ernie, evaluate, monkeypatch, capsys):
    heads = {}

    def spy(base, head, **options):
        heads[id(head)] = head
        return mtp.generate(base, head, **options)

    monkeypatch.setattr(methods, "generate", spy)
    report = evaluate(*ernie[0], "--conventions")
    figures = report["overall"]["methods"]
    assert list(figures) == ["head:3", "head:3/vllm-legacy", "head:3/vllm", "head:3/paddle"]
    best = max(figures, key=lambda name: figures[name]["tokens_per_pass"])
    assert f"best first: {best} " in capsys.readouterr().out

    tokens, hidden, rotation = tiny.random_ids(1, 5), tiny.random_hidden(1, 5), reference.rotation
    conventions = [(False, True), (True, False), (True, True), (False, True)]
    after = reference.norm(hidden, ernie[1]["model.norm.weight"])
    given = [after[0]] * 3 + [100 * hidden[0]]  # At that size, a norm's epsilon counts for nothing.
    for head, (legacy, pairs), own in zip(heads.values(), conventions, given, strict=True):
        monkeypatch.setattr(reference, "rotation", lambda at, _, pairs=pairs: rotation(at, pairs))
        expected = reference.layer_output(ernie[1], tokens[0], own, legacy=legacy)
        torch.testing.assert_close(head(tokens, after)[0], expected.float(), atol=1e-4, rtol=1e-4)


def test_batches_count_no_padding_and_name_the_peers_that_cant_run(guessable, evaluate, tmp_path):
    model = shutil.copytree(guessable[0], tmp_path / "model")
    single = evaluate(model, "--methods", "plain")
    texts = [run["trials"]["plain"]["texts"][0] for run in single["runs"]]
    tiny.edit_json(model / "generation_config.json", eos_token_id=[end := texts[0][4]])
    texts = [text[: text.index(end) + 1] if end in text else text for text in texts]
    words = [model, *guessable[1:], "--methods", "plain,ours:0,head:2,lookup:3"]
    report, alone = evaluate(*words, "--batch-size", 2), evaluate(*words)
    assert [run["prompts"] for run in report["runs"]] == [[1, 3], [2, 4]]
    assert report["runs"][0]["trials"]["head:2"]["texts"] == [texts[0], texts[2]]
    assert len(texts[0]) != len(texts[2])
    for name, figures in report["overall"]["methods"].items():
        assert figures["tokens"] == sum(map(len, texts))
        expected = alone["overall"]["methods"][name]["tokens_per_pass"]
        assert figures["tokens_per_pass"] == pytest.approx(expected, rel=0.1)
    assert "batch" in report["skipped"]["lookup:3"]


def test_an_assistant_with_another_vocabulary(guessable, evaluate, tmp_path):
    tiny.guessable_model(vocab_size=tiny.VOCAB + 4)[0].save_pretrained(tmp_path / "small")
    tiny.byte_tokenizer().save_pretrained(tmp_path / "small")
    words = ["--methods", "plain", "--assistant", tmp_path / "small", "--sample", 1]
    assert evaluate(*guessable, *words)["overall"]["methods"]["assistant"]["tokens"] > 0


def test_a_compiler_that_fails_is_named(guessable, evaluate, monkeypatch, capsys):
    def broken(*_, **__):
        raise RuntimeError("No working C++ compiler")

    monkeypatch.setattr(torch, "compile", broken)
    report = evaluate(*guessable, "--methods", "ours,compiled", "--sample", 1)
    assert list(report["overall"]["methods"]) == ["ours"]
    assert "compiled can't run: No working C++ compiler" in capsys.readouterr().out


def test_the_seed_fixes_the_samples(guessable, evaluate):
    def texts(seed):
        report = evaluate(*guessable, "--methods", "ours", "--temperature", 2, "--seed", seed)
        return [run["trials"]["ours"]["texts"] for run in report["runs"]]

    assert texts(1) == texts(1) != texts(9)


def test_ctrl_c_keeps_what_was_measured(guessable, evaluate, tmp_path, monkeypatch, capsys):
    calls = []

    def interrupted(*arguments, **options):
        calls.append((tmp_path / "out" / "a.json").exists())
        if len(calls) == 4:
            raise KeyboardInterrupt
        return mtp.generate(*arguments, **options)

    monkeypatch.setattr(methods, "generate", interrupted)
    report = evaluate(*guessable, "--methods", "plain,ours", status=130)
    assert calls == [False, False, True, True]  # The warm-up, and then three prompts.
    assert (report["complete"], report["overall"]["methods"]["plain"]["tokens"]) == (False, 32)
    assert "Stopped early, after 2 of 4 prompts" in capsys.readouterr().out


def test_the_defaults_with_json_on_standard_output(guessable, capsys):
    assert main(["eval", *guessable, "--sample", "4", "--max-new-tokens", "2", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert list(report["categories"]) == ["chat", "code", "maths", "documents"]
    assert list(report["overall"]["methods"]) == [
        "plain",
        "ours",
        "ours:0",
        "lookup:3",
        "lookup:10",
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--prompts bad.jsonl", "bad.jsonl, line 2, is not valid JSON"),
        ("--prompts bad.jsonl --json bad.jsonl", "would replace bad.jsonl"),
        ("--plot a.docx", "end its name in .png"),
        ("--methods assistant", "name one with --assistant"),
        ("--temperature 0 --top-k 5", "--top-k does nothing"),
    ],
)
def test_bad_input_is_named_before_the_model_loads(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bad.jsonl").write_text('"a"\n{"prompt": a}')
    assert main(["eval", "./no/such/model", *words.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_stored_way_of_decoding_is_overridden(guessable, opinionated, evaluate):
    (expected,) = evaluate(*guessable, "--methods", "plain", "--sample", 1)["runs"]
    words = ["--methods", "plain,ours,lookup:2", "--assistant", opinionated[0], "--sample", 1]
    (run,) = evaluate(*opinionated, *words)["runs"]
    texts = [trial["texts"] for trial in run["trials"].values()]
    assert texts == [expected["trials"]["plain"]["texts"]] * 4


def test_several_heads_are_ranked(guessable, evaluate, tmp_path, capsys):
    head = mtp.load_head(tiny.load_base(guessable[0]), guessable[2])
    head.final_gain.neg_()
    head.save_pretrained(tmp_path / "poor")
    words = [guessable[0], "--head", tmp_path / "poor", *guessable[1:]]
    figures = evaluate(*words, "--methods", "ours:0,head:3")["overall"]["methods"]
    assert list(figures) == ["ours:0", "head:3@1", "head:3@2"]
    assert figures["head:3@1"]["tokens_per_pass"] == 1 < figures["head:3@2"]["tokens_per_pass"]
    assert f"under head:3, best first: @2 {guessable[2]} " in capsys.readouterr().out


def test_rewriting_the_results_takes_a_small_share_of_the_time(guessable, evaluate, monkeypatch):
    now, sizes, write = [0.0], [], evaluation.write_text

    def slowly(path, text):
        now[0] += 1
        sizes.append(len(json.loads(text)["runs"]))
        write(path, text)

    monkeypatch.setattr(evaluation.time, "monotonic", lambda: now[0])
    monkeypatch.setattr(evaluation, "write_text", slowly)
    evaluate(*guessable, "--methods", "plain")
    assert sizes == [1, 4]


def test_files_are_written_though_the_reader_has_gone(guessable, evaluate, tmp_path, monkeypatch):
    def gone(*_):
        raise OSError("the pipe is closed")

    monkeypatch.setattr(evaluation.table, "show", gone)
    words = ["--methods", "plain", "--sample", 1, "--plot", tmp_path / "a.svg"]
    assert evaluate(*guessable, *words, status=1)["complete"]
    assert "</svg>" in (tmp_path / "a.svg").read_text()


def test_plain_decoding_bypasses_an_enabled_head():
    base, head = tiny.guessable_model()
    handle = mtp.enable(base, head)
    methods.timed_generate(base, [[5, 6, 7]], {"max_new_tokens": 4})
    assert handle.stats is None
