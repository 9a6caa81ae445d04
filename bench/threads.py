"""How much of its speed decoding keeps with too many threads, and beside a busy process.

Run it on an idle machine. The cases take turns, and each figure is a median. Beside one busy
thread, the fair share of N threads on N cores is N / (N + 1) of their speed alone.
"""

import argparse
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext

import torch

import mtp
from bench.hardware import describe
from mtp.cli.options import at_least
from mtp_kernels.cpu_ops.crowding import HOLD_SECONDS

PROMPT = "Write a Python function that checks whether a number is prime, and explain how it works."
WARM_UP_TOKENS = 8


@contextmanager
def busy_process():
    # It also ends by itself, in case this one is killed.
    code = "import time\nprint(flush=True)\nwhile time.process_time() < 600: sum(range(100_000))"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield
        finally:
            process.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--head", default="auto", help="a head, or `none`")
    parser.add_argument("--max-new-tokens", type=at_least(1), default=96)
    parser.add_argument("--repeats", type=at_least(1), default=5)
    arguments = parser.parse_args()
    model, tokenizer = mtp.load(arguments.model, device="cpu")
    mtp.enable(model, None if arguments.head == "none" else arguments.head)
    turn = [{"role": "user", "content": PROMPT}]
    inputs = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")

    def speed(tokens):
        started = time.perf_counter()
        text = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)
        return (text.shape[1] - inputs["input_ids"].shape[1]) / (time.perf_counter() - started)

    speed(arguments.max_new_tokens)
    cores = torch.get_num_threads()
    print(describe("cpu"), end="\n\n")
    cases = [(cores, False), (1, False), (4 * cores, False), (cores, True)]
    speeds = [[] for _ in cases]
    for _ in range(arguments.repeats):
        time.sleep(HOLD_SECONDS)  # Until then, the threads behave as on crowded cores.
        for (threads, is_beside), taken in zip(cases, speeds, strict=True):
            torch.set_num_threads(threads)
            with busy_process() if is_beside else nullcontext():
                speed(WARM_UP_TOKENS)
                taken.append(speed(arguments.max_new_tokens))

    alone = statistics.median(speeds[0])
    print("| Threads | Beside | Tokens per second | Range | Of its fair share |")
    print("|---|---|---|---|---|")
    for (threads, is_beside), taken in zip(cases, speeds, strict=True):
        median, share = statistics.median(taken), min(threads, cores) / (cores + is_beside)
        print(
            f"| {threads} | {'a busy process' if is_beside else 'nothing'} | {median:.1f} "
            f"| {min(taken):.1f} to {max(taken):.1f} | {median / (share * alone):.0%} |"
        )


if __name__ == "__main__":
    main()
