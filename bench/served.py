"""`mtp serve` beside the same decoding in a process of one's own, and beside the plain server.

    python -m bench.served MODEL --prompts question.jsonl --sample 24 --max-new-tokens 128

The sides take turns at each prompt, in rotating order. A side's time runs from messages to text.
"""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import partial

from openai import OpenAI

import mtp
from bench import hardware
from mtp.cli.head import head_if_any
from mtp.cli.models import Models, prepare
from mtp.cli.options import (
    add_base_options,
    add_head_options,
    add_prompt_options,
    base_option_words,
)
from mtp.evaluate.prompts import read_prompts, sample

HOST = "127.0.0.1"
REFERENCE = "In process"


@contextmanager
def server(*words):
    with socket.create_server((HOST, 0)) as listener:
        port = listener.getsockname()[1]
    command = [sys.executable, "-m", *words, "--host", HOST, "--port", str(port)]
    environment = os.environ | {"HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=environment) as process,
    ):
        try:
            while not is_listening(port):
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{words[0]} ended early:\n{log.read()}")
                time.sleep(0.2)
            with OpenAI(base_url=f"http://{HOST}:{port}/v1", api_key="unused") as client:
                yield client, client.models.list().data[0].id
        finally:
            process.terminate()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def in_process(models, messages, limit):
    """Return the text and the number of its tokens, as every side does."""
    base, tokenizer = models.ours, models.tokenizer
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    ids = base.generate(**inputs.to(base.device), max_new_tokens=limit, do_sample=False)
    new = ids[0, inputs["input_ids"].shape[1] :]
    return tokenizer.decode(new, skip_special_tokens=True), len(new)


def whole(client, name, messages, limit):
    request = {"model": name, "messages": messages, "max_tokens": limit, "temperature": 0}
    reply = client.chat.completions.create(**request)
    return reply.choices[0].message.content, reply.usage.completion_tokens


def streamed(client, name, messages, limit):
    request = {"model": name, "messages": messages, "max_tokens": limit, "temperature": 0}
    *chunks, last = client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    return text, last.usage.completion_tokens


def race(sides, conversations, limit):
    """Return each side's text, tokens and seconds for each conversation."""
    runs, names = {name: [] for name in sides}, list(sides)
    for side in sides.values():
        side([{"role": "user", "content": "Describe a harbour."}], min(limit, 32))
    for turn, messages in enumerate(conversations):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            start = time.perf_counter()
            answer = sides[name](messages, limit)
            runs[name].append((*answer, time.perf_counter() - start))
    return runs


def report(runs):
    rates = {name: sum(r[1] for r in rows) / sum(r[2] for r in rows) for name, rows in runs.items()}
    print("| Side | Tokens/s | Of the speed in process | Equal texts |\n|---|---|---|---|")
    for name, rows in runs.items():
        equal = sum(row[:2] == own[:2] for row, own in zip(rows, runs[REFERENCE], strict=True))
        share = rates[name] / rates[REFERENCE]
        print(f"| {name} | {rates[name]:.1f} | {share:.0%} | {equal} of {len(rows)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add_base_options(parser)
    add_head_options(parser)
    add_prompt_options(parser)
    arguments = parser.parse_args()
    prompts = sample(read_prompts(arguments.prompts), arguments.sample)
    models = Models(prepare(arguments))
    mtp.enable(models.ours, head_if_any(models.ours, arguments.head, arguments.backend))
    head = ["--backend", arguments.backend, *(["--head", arguments.head] if arguments.head else [])]
    placing = ["--device", str(models.ours.device), "--dtype", models.precision()["dtype"]]
    with ExitStack() as stack:
        ours = stack.enter_context(
            server("mtp", "serve", arguments.model, *base_option_words(arguments), *head)
        )
        plain = stack.enter_context(
            server("transformers.cli.transformers", "serve", arguments.model, *placing)
        )
        # Our server meets each prompt twice, so this process does too. That also shows the noise.
        sides = {
            REFERENCE: partial(in_process, models),
            "`mtp serve`, streaming": partial(streamed, *ours),
            "In process, again": partial(in_process, models),
            "`mtp serve`, whole answers": partial(whole, *ours),
            "`transformers serve`, streaming": partial(streamed, *plain),
        }
        runs = race(sides, [list(prompt.messages) for prompt in prompts], arguments.max_new_tokens)
    print(hardware.describe(models.ours.device))
    report(runs)


if __name__ == "__main__":
    main()
