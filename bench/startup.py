"""What a model costs before and while it answers: compiling, loading, and peak memory (Linux).

It runs twice, each time in a new process: with an empty cache of compiled kernels, and then again.
Then it times a warm `mtp generate` to its first token, beside the imports that any program needs.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

import psutil

PROMPT_TOKENS, NEW_TOKENS = 500, 12
IMPORTS = "import torch; from transformers import LlamaForCausalLM; print(flush=True)"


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


def until_output(words):
    """Return the seconds, on the clock and of the CPU, until Python first writes to stdout."""
    # An installed package has its bytecode.
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    started, pipe = time.perf_counter(), subprocess.PIPE
    with psutil.Popen(
        [sys.executable, *words],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=pipe,
        stderr=pipe,
    ) as process:
        if not process.stdout.read(1):
            raise SystemExit(process.stderr.read().decode())
        seconds, used = time.perf_counter() - started, process.cpu_times()
        process.kill()
    return seconds, used.user + used.system


def compare_with_imports(model, quantize, repeats):
    generate = ["-m", "mtp", "generate", model, "Why is the sky blue?", "--device", "cpu"]
    generate += ["--quantize", quantize] if quantize else []
    until_output(generate)  # It fills the caches.
    runs = [(*until_output(["-c", IMPORTS]), *until_output(generate)) for _ in range(repeats)]
    medians = list(map(statistics.median, zip(*runs, strict=True)))
    imports, ours = medians[:2], medians[2:]
    print(f"| Median of {repeats} | Seconds | CPU seconds |\n|---|---|---|")
    for name, (seconds, used) in {
        "Importing torch and a transformers model": imports,
        "`mtp generate`, to its first token": ours,
        "The difference": [b - a for a, b in zip(imports, ours, strict=True)],
    }.items():
        print(f"| {name} | {seconds:.1f} | {used:.1f} |")


def first_and_later(model, quantize):
    print(f"The peak is over a prompt of {PROMPT_TOKENS} tokens.\n")
    print("| Run | Imports, s | Loading, s | A first token, s | Weights, MB | Peak, MB |")
    print("|---|---|---|---|---|---|")
    command = [sys.executable, "-m", "bench.startup", model, "--once"]
    command += ["--quantize", quantize] if quantize else []
    with tempfile.TemporaryDirectory() as folder:
        for name in ("First", "Later"):
            environment = os.environ | {"NUMBA_CACHE_DIR": folder}
            figures = subprocess.check_output(command, env=environment, text=True)
            print(f"| {name} | {figures.strip()} |")
    print()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantize", choices=["int8", "int4"])
    parser.add_argument("--once", action="store_true", help="measure in this process")
    parser.add_argument("--warm", action="store_true", help="time only `mtp generate`")
    parser.add_argument("--repeats", type=int, default=5, help="of that timing")
    arguments = parser.parse_args()
    if arguments.once:
        measure(arguments.model, arguments.quantize)
        return
    if not arguments.warm:
        first_and_later(arguments.model, arguments.quantize)
    compare_with_imports(arguments.model, arguments.quantize, arguments.repeats)


if __name__ == "__main__":
    main()
