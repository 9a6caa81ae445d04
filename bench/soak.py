"""Many mixed requests to `mtp serve`, a tenth of them malformed or abandoned.

It fails unless every good answer is the one that its request gets alone, and memory stays flat.
"""

import argparse
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import openai

from bench.serve_process import serving
from mtp.evaluate.prompts import read_prompts

KINDS, QUARTERS, CLIENTS = 60, 4, 8
GROWTH_MB = 50  # that is allowed after the first quarter, in which the prefix cache fills
SCHEMA = {"type": "object", "properties": {"answer": {"type": "string", "maxLength": 12}}}
FIELDS = [
    {},
    {"temperature": 0.8, "seed": 1},
    {"temperature": 1.0, "top_p": 0.9, "seed": 2, "presence_penalty": 0.5},
    {"stop": [" the"], "logprobs": True},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}},
]
MALFORMED = [
    {"messages": "Hi"},
    {"messages": [{"content": 5}]},
    {"temperature": -1},
    {"max_tokens": 0},
    {"logit_bias": {"99999999": 1}},
    {"messages": [{"role": "user", "content": "word " * 100_000}]},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": False}}},
]


def good_requests(rng):
    texts = [prompt.messages[-1]["content"] for prompt in read_prompts(None)]
    for _ in range(KINDS):
        system = [{"role": "system", "content": rng.choice(texts[:3])[:150]}] * rng.randrange(2)
        messages = [*system, {"role": "user", "content": rng.choice(texts)[: rng.randint(5, 120)]}]
        yield messages, rng.randint(1, 12), rng.choice(FIELDS)


def send(server, good, expected, seed):
    """Say whether the server did right."""
    rng = random.Random(seed)
    kind, chance = rng.randrange(len(good)), rng.random()
    messages, limit, fields = good[kind]
    if chance >= 0.1:
        return server.ask(messages, limit, rng.random() < 0.5, **fields)[:2] == expected[kind]
    create, request = server.client.chat.completions.create, {"model": server.name}
    if chance < 0.05:
        with suppress(openai.BadRequestError, openai.UnprocessableEntityError):
            create(**request, messages=messages, extra_body=rng.choice(MALFORMED))
            return False
        return True
    long = [{"role": "user", "content": f"{seed} " + "Go on. " * rng.choice([1, 300])}]
    with suppress(openai.APITimeoutError):
        reply = create(**request, messages=long, max_tokens=500, stream=seed % 2 == 0, timeout=0.1)
        if seed % 2 == 0:
            reply.close()
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=2000)
    arguments, good = parser.parse_args(), list(good_requests(random.Random(0)))
    words = "-m", "mtp", "serve", arguments.model, "--prefix-cache-size", "64"
    with serving(sys.executable, *words) as server, ThreadPoolExecutor(CLIENTS) as pool:
        expected = [server.ask(messages, n, **fields)[:2] for messages, n, fields in good]
        print("| Requests | Wrong | Memory, MB |\n|---|---|---|")
        wrong, sizes, count = 0, [], arguments.requests // QUARTERS
        for quarter in range(QUARTERS):
            seeds = range(quarter * count, (quarter + 1) * count)
            wrong += list(pool.map(lambda n: send(server, good, expected, n), seeds)).count(False)
            sizes.append(server.process.memory_info().rss / 1e6)
            print(f"| {seeds.stop} | {wrong} | {sizes[-1]:,.0f} |", flush=True)
    if wrong or sizes[-1] > sizes[0] + GROWTH_MB:
        sys.exit("error: an answer was wrong, or memory grew")


if __name__ == "__main__":
    main()
