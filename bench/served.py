"""`mtp serve` beside the same decoding in a process of one's own, and beside llama-server.

Every request goes through OpenAI's client, and its time runs from messages to text.
"""

import argparse
import shutil
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

import mtp
from bench import hardware
from bench.llama_cpp_build import check_build
from bench.serve_process import Answer, serving
from mtp.cli.head import head_if_any
from mtp.cli.models import prepare
from mtp.cli.options import (
    add_base_options,
    add_head_options,
    add_prompt_options,
    base_option_words,
)
from mtp.evaluate.prompts import read_prompts, sample
from mtp.generation.models import Models

SYSTEM_TOKENS, SLOT_TOKENS = 1500, 2048
SAMPLING = {"temperature": 0.7, "top_k": 40, "top_p": 0.95, "min_p": 0.05}  # as llama.cpp narrows
PERSON = {
    "name": {"type": "string", "maxLength": 40},
    "born": {"type": "integer", "minimum": 1000, "maximum": 2000},
    "country": {"type": "string", "maxLength": 40},
    "known_for": {"type": "string", "maxLength": 120},
}
PEOPLE = ("Ada Lovelace", "Isaac Newton", "Marie Curie", "Galileo", "Jane Austen", "Mozart")


def user(text):
    return [{"role": "user", "content": text}]


def rate(answers):
    return sum(answer.tokens for answer in answers) / sum(answer.seconds for answer in answers)


def table(heading, rows):
    print(f"\n| {heading} |\n" + "|---" * (heading.count("|") + 1) + "|")
    print(*("| " + " | ".join(map(str, row)) + " |" for row in rows), sep="\n", flush=True)


class Bench:
    def __init__(self, arguments, ours, models):
        self._arguments, self._ours, self._models = arguments, ours, models
        self._limit, self._prompts = arguments.max_new_tokens, read_prompts(arguments.prompts)
        self._asked = [list(prompt.messages) for prompt in sample(self._prompts, arguments.sample)]

    def one(self):
        """The sides take turns at each prompt, in rotating order."""
        sides = {"In process": self._in_process, "Streamed": self._ours.ask}
        sides["Whole answers"] = partial(self._ours.ask, stream=False)
        runs, names = {name: [] for name in sides}, list(sides)
        for turn, messages in enumerate([user("Describe a harbour."), *self._asked]):
            for name in names[turn % 3 :] + names[: turn % 3]:
                self._ours.forget()
                time.sleep(0.1)  # The other side's threads spin for a while.
                runs[name] += [sides[name](messages, self._limit)][:turn]
        rows, own = [], runs["In process"]
        for name, answers in runs.items():
            equal = sum(a[:2] == b[:2] for a, b in zip(answers, own, strict=True))
            share = f"{rate(answers) / rate(own):.0%}"
            rows.append((name, f"{rate(answers):.1f}", share, f"{equal} of {len(own)}"))
        table("One client | Tokens/s | Of the speed in process | Equal texts", rows)

    def turns(self):
        """Two conversations alternate, each with a long system prompt of its own."""

        def waits(server):
            chats = [[{"role": "system", "content": self._long_text(n)}] for n in range(2)]
            for question in ("What is this about?", "Say more about the first part."):
                answers = [server.ask(chat + user(question), 24) for chat in chats]
                for chat, answer in zip(chats, answers, strict=True):
                    chat += [*user(question), {"role": "assistant", "content": answer.text}]
                yield statistics.mean(answer.wait for answer in answers)

        self._ours.forget()
        runs = {"`mtp serve`": list(waits(self._ours))}
        runs |= {name: list(waits(peer)) for name, peer in self._peers(2)}
        rows = [(name, f"{a:.2f}", f"{b:.3f}", f"{a / b:.0f}") for name, (a, b) in runs.items()]
        table("Wait for a first token | First turn, s | Second turn, s | Times less", rows)

    def clients(self):
        def run(server, count):
            def ask(seed):
                return server.ask(self._asked[seed], self._limit, seed=seed, **SAMPLING)

            start = time.perf_counter()
            with ThreadPoolExecutor(count) as pool:
                answers = list(pool.map(ask, range(len(self._asked))))
            speed = sum(answer.tokens for answer in answers) / (time.perf_counter() - start)
            return speed, [answer.text for answer in answers]

        rows, alone = [], None
        for count in (1, 4, 16):
            self._ours.forget()
            speed, texts = run(self._ours, count)
            alone = alone or texts
            equal = f"{sum(map(str.__eq__, texts, alone))} of {len(texts)}"
            peers = {n: run(peer, count)[0] for n, peer in self._peers(count)}
            best = max(peers, key=peers.get, default=None)
            beside = (
                (f"{peers[best]:.1f} ({best})", f"{speed / peers[best]:.2f}") if best else ("", "")
            )
            rows.append((count, f"{speed:.1f}", *beside, equal))
        table("Clients | Tokens/s | The best peer's | Ours over it | Texts as alone", rows)

    def short(self):
        def short():
            return self._ours.ask(user("Name three rivers in Europe."), 16).seconds

        def beside(messages, limit, **fields):
            self._ours.forget()
            if messages is None:
                return short()
            request = {"model": self._ours.name, "messages": messages, "max_tokens": limit}
            with self._ours.client.chat.completions.create(**request, **fields, stream=True):
                time.sleep(0.3)
                return short()

        endless = {"logit_bias": {str(self._models.tokenizer.eos_token_id): -100}}
        cases = {
            "Alone": partial(beside, None, 0),
            "Beside a long answer": partial(beside, user("Write a long story."), 1000, **endless),
            "Beside a long prompt": partial(beside, user(self._long_text(0)), 1),
        }
        runs = [[case() for case in cases.values()] for _ in range(5)]
        seconds = dict(zip(cases, map(statistics.median, zip(*runs, strict=True)), strict=True))
        rows = [(name, f"{s:.2f}", f"{s / seconds['Alone']:.2f}") for name, s in seconds.items()]
        table("A request for 16 tokens | Seconds | Over its time alone", rows)

    def json(self):
        schema = {"type": "object", "properties": PERSON, "required": [*PERSON]}
        strict = {"name": "person", "schema": schema | {"additionalProperties": False}}
        formats = {"Free text": {"type": "text"}}
        formats["Under a schema"] = {"type": "json_schema", "json_schema": strict}
        runs = {name: [] for name in formats}
        for person in PEOPLE:
            messages = user(f"Describe {person} in JSON, with the keys {', '.join(PERSON)}.")
            for name, format in formats.items():
                self._ours.forget()
                runs[name].append(self._ours.ask(messages, 64, response_format=format))
        rows = []
        for name, answers in runs.items():
            later = [Answer("", a.tokens - 1, a.seconds - a.wait) for a in answers]
            length = statistics.mean(answer.tokens for answer in answers)
            rows.append((name, f"{length:.0f}", f"{rate(answers):.1f}", f"{rate(later):.1f}"))
        table("JSON | Tokens in an answer | Tokens/s | After the first token", rows)

    def _in_process(self, messages, limit):
        base, tokenizer, start = self._models.ours, self._models.tokenizer, time.perf_counter()
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        ids = base.generate(**inputs.to(base.device), max_new_tokens=limit, do_sample=False)
        new = ids[0, inputs["input_ids"].shape[1] :]
        text = tokenizer.decode(new, skip_special_tokens=True)
        return Answer(text, len(new), time.perf_counter() - start)

    def _long_text(self, half):
        texts = [prompt.messages[-1]["content"] for prompt in self._prompts[half::2]]
        ids = self._models.tokenizer.encode("\n".join(texts[:100]), verbose=False)
        return self._models.tokenizer.decode((ids * SYSTEM_TOKENS)[:SYSTEM_TOKENS], True)

    def _peers(self, slots):
        """Yield a llama-server for each setting, one after another, as each holds much memory."""
        arguments, threads = self._arguments, torch.get_num_threads()
        for choice in arguments.flash_attn if arguments.llama_bin and slots > 1 else ():
            setting = f"-fa {choice}"
            words = f"-t {threads} -tb {threads} -np {slots} -c {slots * SLOT_TOKENS} {setting}"
            words += " --offline --device none"
            with serving(llama_server(arguments), "-m", arguments.model, *words.split()) as peer:
                yield f"llama-server {setting}", peer


def llama_server(arguments):
    return shutil.which("llama-server", path=arguments.llama_bin)


def main():
    parts = ["one", "turns", "clients", "short", "json"]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add_base_options(parser)
    add_head_options(parser)
    add_prompt_options(parser)
    add = parser.add_argument
    add("--llama-bin", metavar="FOLDER", help="holds llama-server, to run on the same GGUF file")
    add("--flash-attn", nargs="+", choices=["on", "off"], default=["on", "off"], help="the peer's")
    add("--parts", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    if arguments.llama_bin:
        if not (llama_server(arguments) and arguments.model.endswith(".gguf")):
            parser.error("--llama-bin needs a folder with llama-server, and a .gguf file as MODEL")
        check_build(llama_server(arguments))
    models = Models(prepare(arguments))
    mtp.enable(models.ours, head_if_any(models.ours, arguments.head, arguments))
    head = ["--backend", arguments.backend, *(["--head", arguments.head] if arguments.head else [])]
    words = "-m", "mtp", "serve", arguments.model, *base_option_words(arguments), *head
    print(hardware.describe(models.ours.device))
    with serving(sys.executable, *words) as ours:
        bench = Bench(arguments, ours, models)
        for part in arguments.parts:
            getattr(bench, part)()


if __name__ == "__main__":
    main()
