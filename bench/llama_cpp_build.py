"""Checking that a llama.cpp was built for this processor: one that wasn't is far slower."""

import re
import subprocess
import tempfile
from pathlib import Path

import torch

from bench.llama_cpp_server import START_SECONDS, address_arguments

# The instructions that llama.cpp's products use: its name for each, and torch's.
FEATURES = {
    "AVX": "avx",
    "AVX2": "avx2",
    "FMA": "fma3",
    "F16C": "f16c",
    "AVX_VNNI": "avx_vnni",
    "AVX512": "avx512_f",
    "AVX512_VNNI": "avx512_vnni",
    "AVX512_BF16": "avx512_bf16",
    "AMX_INT8": "amx_int8",
    "NEON": "neon",
    "FP16_VA": "fp16_arith",
    "DOTPROD": "dot",
    "MATMUL_INT8": "i8mm",
}
RECIPE = (
    "In llama.cpp's source, run `cmake -B build -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON && "
    "cmake --build build -j --target llama-server` on this machine, and give --llama-bin build/bin"
)


def check_build(server):
    """Return the features that the build reports, if it uses all that the processor has."""
    built, capabilities = _reported_features(server), torch.cpu.get_capabilities()
    wanted = [feature for feature, name in FEATURES.items() if capabilities.get(name)]
    covered = {*built, "AVX_VNNI"} if "AVX512_VNNI" in built else built  # The same, but wider.
    if missing := [feature for feature in wanted if feature not in covered]:
        raise ValueError(
            f"{server} is built without {', '.join(missing)}, which this processor has, so it "
            f"would be no fair peer. {RECIPE}"
        )
    return built


def _reported_features(server):
    # The server logs them before it looks for its model, and ends when there is none.
    with tempfile.TemporaryDirectory() as folder:
        command = [server, "--model", Path(folder, "none.gguf"), "--verbosity", "4"]
        log = subprocess.run(
            [*command, *address_arguments()[1]],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=START_SECONDS,
            check=False,
        ).stdout
    if not (line := re.search(r"system_info: .*?\|(.*)", log)):
        ending = log.strip().rpartition("\n")[2] or "nothing"
        raise ValueError(f"{server} doesn't report its features (it said: {ending}). {RECIPE}")
    return re.findall(r"(\w+) = 1 ", line[1])
