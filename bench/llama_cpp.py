"""`mtp eval` with llama.cpp as more peers, on the same token ids and number of threads.

If MODEL is a GGUF file, both sides run that file. Of a checkpoint, llama.cpp gets each of --types.
Those files are written for a plain Llama, and for other models the error names the file to make.

A llama-server for each weight type and setting runs on the loopback interface until the end, with
one slot and no prompt cache. Each side starts once the other's threads are idle. llama.cpp's time
after the first token is its own figure, without HTTP.

Built by GCC 12, llama.cpp's AMX code crashes. If you have no newer compiler, put
`asm volatile("" :: "r"(&tc) : "memory");` before `_tile_loadconfig` in its mmq.cpp.
"""

import argparse
import hashlib
import re
import shlex
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

import torch

from bench.llama_cpp_build import RECIPE, check_build
from bench.llama_cpp_server import serving
from mtp.cli.eval import add_options
from mtp.cli.evaluation import Evaluation
from mtp.cli.options import generate_options
from mtp.evaluate.names import FLOAT32, MethodName

# Each weight type, and the group with whose best setting ours is compared.
TYPES = {"BF16": "16-bit", "F16": "16-bit", "Q8_0": "Q8_0", "F32": "F32"}
COMMON = "--parallel 1 --device none --cache-ram 0 --flash-attn on"
FP32_CACHE = "--cache-type-k f32 --cache-type-v f32"
# Its default, 48 drafts after a match of 12, suits editing a file and finds little in a chat.
NGRAM = "--spec-type ngram-simple --spec-ngram-simple-size-n 2 --spec-ngram-simple-size-m 3"
# Flash attention reads prompts fastest, and after a long one, decoding is fastest without it.
SETTINGS = {"ngram": NGRAM, "no-fa": "-fa off", "no-fa-ngram": f"-fa off {NGRAM}"}


def parse_arguments(words):
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser)
    add = parser.add_argument_group("llama.cpp").add_argument
    add("--gguf-dir", type=Path, metavar="FOLDER", help="a file for each type; written if missing")
    add("--types", type=_types, default="BF16,F16,Q8_0", help="default: %(default)s")
    add("--gguf", type=Path, metavar="FILE", help="one file; written in fp32 if it doesn't exist")
    add("--llama-bin", metavar="FOLDER", help="holds llama-server (default: the PATH)")
    add("--server-args", type=shlex.split, default=[], help='for all, as --server-args="-fa on"')
    add(
        "--setting",
        type=_setting,
        action="append",
        default=[(name, shlex.split(words)) for name, words in SETTINGS.items()],
        metavar="NAME=ARGS",
        help=f"run each file with these arguments too; repeatable. There are already "
        f"{', '.join(SETTINGS)}, and NAME= drops one",
    )
    parser.set_defaults(methods=[MethodName("plain"), MethodName("ours")], device="cpu")
    arguments = parser.parse_args(words)
    is_fp32 = arguments.dtype in (None, "float32") and not arguments.load_in_4bit
    is_greedy = not (generate_options(arguments)["do_sample"] or arguments.repetition_penalty)
    if not (is_fp32 and is_greedy and arguments.batch_size == 1 and arguments.device == "cpu"):
        parser.error("this compares greedy decoding of one prompt at a time, in fp32 on a CPU")
    arguments.is_same_file = arguments.model.endswith(".gguf")
    if arguments.is_same_file and (arguments.gguf_dir or arguments.gguf):
        parser.error("llama.cpp runs MODEL's own file; leave out --gguf-dir and --gguf")
    if not (arguments.is_same_file or arguments.gguf_dir or arguments.gguf):
        parser.error("name a folder for llama.cpp's model files with --gguf-dir")
    arguments.server = shutil.which("llama-server", path=arguments.llama_bin)
    if arguments.server is None:
        parser.error(f"there is no llama-server. {RECIPE}")
    return arguments


def _types(text):
    types = text.upper().split(",")
    if not set(types) <= set(TYPES):
        raise argparse.ArgumentTypeError(f"expected some of {','.join(TYPES)}, got {text!r}")
    return types


def _setting(text):
    if not (match := re.fullmatch(r"(\w[\w.-]*)=(.*)", text)):
        raise argparse.ArgumentTypeError(f'expected one such as "fa=-fa on", got {text!r}')
    return match[1], shlex.split(match[2])


def model_files(arguments, base, tokenizer):
    """Return each weight type's file, with "" for that of --gguf, and write those that lack."""
    if arguments.is_same_file:
        return {"": Path(arguments.model)}
    files = {"": arguments.gguf} if arguments.gguf else {}
    if arguments.gguf_dir:
        stem = f"{Path(arguments.model).resolve().name}-{_digest(base)}"
        files |= {kind: arguments.gguf_dir / f"{stem}-{kind}.gguf" for kind in arguments.types}
    for kind, path in files.items():
        if path.exists():
            continue
        from bench.gguf_file import write_gguf

        write_gguf(base, tokenizer, path, kind or "F32")
    return files


def _digest(base):
    """Keep a fine-tune from being taken for another model of the same name."""
    sample = torch.cat([weight.detach().flatten()[:64].float() for weight in base.parameters()])
    return hashlib.sha256(sample.numpy().tobytes()).hexdigest()[:8]


def servers(arguments, files):
    """Yield each peer's name, file and arguments. The last of a repeated argument counts."""
    threads = torch.get_num_threads()
    common = shlex.split(f"--threads {threads} --threads-batch {threads} {COMMON}")
    settings = {"": []} | {name: words for name, words in dict(arguments.setting).items() if words}
    for kind, path in files.items():
        is_fp32 = kind in ("", "F32") and not arguments.is_same_file
        cache = shlex.split(FP32_CACHE) if is_fp32 else []
        for setting, words in settings.items():
            variant = "+".join(filter(None, [kind, setting]))
            name = MethodName("llama.cpp", variant=variant or None, group=TYPES.get(kind))
            yield name, path, [*common, *cache, *arguments.server_args, *words]


def main(words=None):
    arguments = parse_arguments(words)
    versions = {"llama.cpp features": " ".join(check_build(arguments.server))}
    evaluation = Evaluation(arguments)
    files = model_files(arguments, evaluation.base, evaluation.tokenizer)
    with ExitStack() as running:
        peers = []
        for name, path, settings in servers(arguments, files):
            command = [arguments.server, "--model", path, *settings]
            method, build = running.enter_context(serving(name, command))
            peers.append(method)
            versions[str(name)] = f"{build} {shlex.join(settings)}"
        # Beside a peer on fp32 weights, we run on those too.
        has_fp32 = MethodName("plain") in arguments.methods or "" in files or "F32" in files
        needs_copy = has_fp32 and evaluation.models.is_narrow
        wide = [MethodName("ours", variant=FLOAT32)] * needs_copy
        evaluation.run(peers, versions, wide)


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
