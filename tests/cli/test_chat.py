import io

import pytest

from mtp.cli import conversation
from mtp.cli.main import main
from tests import bases, tiny

TURNS = ["Hello there", "Go on, at some length", "And then?", "Why is that?"]
# Like a reasoning model's, it opens an answer in a way that it leaves out of earlier ones.
REWRITING = (
    "{% for m in messages %}<turn>{{ m.role[0] }}{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<turn>a<think>{% endif %}"
)


class Keyboard(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def chat(monkeypatch, capsys):
    """Give what was printed, and for each call: its prompt, the tokens not cached, its output."""

    def run(model, typed, *words, status=0, stdin=io.StringIO):
        def spy(*arguments, **options):
            ids, out = arguments[3], generate(*arguments, **options)
            calls.append((ids, ids.shape[1] - out.stats.cached_tokens, out))
            return out

        calls, generate = [], conversation.generate_on
        with monkeypatch.context() as patch:
            patch.setattr(conversation, "generate_on", spy)
            patch.setattr("sys.stdin", stdin(typed))
            capsys.readouterr()
            assert main(["chat", *map(str, model), "--max-new-tokens", "10", *words]) == status
        return capsys.readouterr(), calls

    return run


def plain_answers(folder, turns, messages=()):
    base, messages = tiny.load_base(folder), list(messages)
    tokenizer = tiny.PreTrainedTokenizerFast.from_pretrained(folder)
    for turn in turns:
        messages.append({"role": "user", "content": turn})
        ids = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        new = base.generate(**ids, max_new_tokens=10)[0, ids["input_ids"].shape[1] :]
        messages.append({"role": "assistant", "content": tokenizer.decode(new, True)})
        yield messages[-1]["content"] + "\n"


@pytest.mark.parametrize(
    ("model_type", "settings", "template"),
    [
        ("llama", {}, None),
        ("llama", {}, REWRITING),
        ("mistral", {"sliding_window": 8}, REWRITING),
        pytest.param(
            "qwen3_5_text", bases.QWEN_HYBRID, REWRITING, marks=bases.needs_recurrent_history
        ),
    ],
    ids=["appending", "rewriting", "rewriting past a window", "recurrent"],
)
def test_each_turn_is_plain_decodings_and_reads_only_what_is_new(
    chat, tmp_path, model_type, settings, template
):
    base, head = tiny.guessable_model(model_type, **settings)
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = template or tokenizer.chat_template
    for part in (base, tokenizer):
        part.save_pretrained(tmp_path)
    head.save_pretrained(tmp_path / "mtp_head")
    words = ["--system", "Be kind", "--tree-size", "3"]
    (out, notes), calls = chat([tmp_path, "--device", "cpu"], "\n".join(TURNS), *words)
    assert out == "".join(
        plain_answers(tmp_path, TURNS, [{"role": "system", "content": "Be kind"}])
    )
    assert notes.count("in place of 10") == len(TURNS)
    # At most the last answer, of up to 3 bytes a token, the new turn and the template's marks.
    # A recurrence goes on from 16 tokens before the last prompt's end.
    assert calls[-1][1] <= 30 + len(TURNS[-1]) + 14 + 16 * ("layer_types" in settings)
    assert calls[-1][0].shape[1] > 120


def test_lines_join_and_commands_act(chat, guessable):
    (out, _), calls = chat(guessable, "\ufeffOne\\\r\ntwo\r\n\n/clear\n/usr/bin?\n/exit\nUnread\n")
    prompts = [tiny.byte_tokenizer().decode(ids[0]) for ids, *_ in calls]
    assert prompts == ["<turn>uOne\ntwo</s><turn>a", "<turn>u/usr/bin?</s><turn>a"]
    assert out.endswith(next(plain_answers(guessable[0], ["/usr/bin?"])))


def test_a_turn_that_does_not_fit_is_dropped_when_typed_and_ends_a_script(chat, guessable):
    typed = f"Hi\n{'x' * 2000}\nMore\n"
    (_, notes), calls = chat(guessable, typed, stdin=Keyboard)
    assert "start afresh with /clear" in notes
    assert len(calls) == 2
    assert "xxxx" not in tiny.byte_tokenizer().decode(calls[1][0][0])
    assert len(chat(guessable, typed, status=1)[1]) == 1


def test_an_interrupted_answer_stays_in_the_conversation(chat, guessable, monkeypatch):
    class Interrupted(conversation.ColourStreamer):
        def put(self, ids):
            super().put(ids)
            if self.tokens and not partial:
                partial.extend(self.tokens)
                raise KeyboardInterrupt

    partial = []
    monkeypatch.setattr(conversation, "ColourStreamer", Interrupted)
    (_, notes), [(ids, _, out)] = chat(guessable, "Hi\nMore\n", stdin=Keyboard)
    assert "Stopped." in notes
    tokenizer = tiny.byte_tokenizer()
    assert f"<turn>a{tokenizer.decode(partial, True)}</s><turn>uMore" in tokenizer.decode(ids[0])
    assert out.sequences.equal(tiny.load_base(guessable[0]).generate(ids, max_new_tokens=10))


def test_ctrl_c_at_the_prompt_and_an_unknown_command_send_nothing(chat, guessable):
    class Interrupted(Keyboard):
        def readline(self, *size):
            if (line := super().readline(*size)) == "^C\n":
                raise KeyboardInterrupt
            return line

    printed, calls = chat(guessable, "Half\\\n^C\n/quit\nHi\n", stdin=Interrupted)
    assert printed.err.count("/exit leaves") == 2
    assert [ids.tolist() for ids, *_ in calls] == [chat(guessable, "Hi")[1][0][0].tolist()]
