"""What a model costs before and while it answers: compiling, loading, and peak memory (Linux).

It runs twice, each time in a new process: with an empty cache of compiled kernels, and then again.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

PROMPT_TOKENS, NEW_TOKENS = 500, 12


def measure(source, quantize):
    started = time.perf_counter()
    import torch
    from transformers import LlamaForCausalLM  # noqa: F401

    import mtp
    from bench.loading import resident
    from mtp_kernels.compact import stored

    load, generate = mtp.load, mtp.generate
    imported = time.perf_counter()
    model, _ = load(source, quantize, device="cpu")
    loaded = time.perf_counter()
    generate(model, None, torch.arange(5)[None], max_new_tokens=1)
    answered = time.perf_counter()
    generate(model, None, torch.arange(PROMPT_TOKENS)[None], max_new_tokens=NEW_TOKENS)
    seconds = imported - started, loaded - imported, answered - loaded
    sizes = sum(stored(weight).nbytes for weight in model.parameters()), resident("VmHWM")
    print(*(f"{s:.1f}" for s in seconds), *(f"{size / 1e6:,.0f}" for size in sizes), sep=" | ")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantize", choices=["int8", "int4"])
    parser.add_argument("--once", action="store_true", help="measure in this process")
    arguments = parser.parse_args()
    if arguments.once:
        measure(arguments.model, arguments.quantize)
        return
    print(f"The peak is over a prompt of {PROMPT_TOKENS} tokens.\n")
    print("| Run | Imports, s | Loading, s | A first token, s | Weights, MB | Peak, MB |")
    print("|---|---|---|---|---|---|")
    command = [sys.executable, "-m", "bench.startup", *sys.argv[1:], "--once"]
    with tempfile.TemporaryDirectory() as folder:
        for name in ("First", "Later"):
            environment = os.environ | {"NUMBA_CACHE_DIR": folder}
            figures = subprocess.check_output(command, env=environment, text=True)
            print(f"| {name} | {figures.strip()} |")


if __name__ == "__main__":
    main()
