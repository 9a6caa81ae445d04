"""Peak memory and time of reading a head of ERNIE-21B's shape, as the rest of the model grows.

    python -m bench.loading

Linux only. The base's shards are sparse files, so that only the head takes room on disk.
"""

import argparse
import json
import math
import multiprocessing
import re
import tempfile
import timeit
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

from mtp.checkpoint.layout import empty_head
from mtp.checkpoint.reading import read_config, read_head
from mtp.head.config import HeadConfig
from mtp.head.folder import stored_views

ERNIE_21B = HeadConfig(
    vocab_size=103424,
    hidden_size=2560,
    intermediate_size=12288,
    num_attention_heads=20,
    num_key_value_heads=4,
    head_dim=128,
)
EXPERT, EXPERTS_PER_SHARD = [1536, 2560], 576
SHARDS = (1, 10)  # of 4.5 GB: ten are about the real model
MAX_RATIO = 1.5


def write_sparse(path, shapes):
    header, end = {}, 0
    for name, shape in shapes.items():
        offsets = [end, end := end + 2 * math.prod(shape)]
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    return dict.fromkeys(shapes, path.name)


def write_head(folder):
    views = stored_views(ERNIE_21B, empty_head(ERNIE_21B).state_dict())
    tensors = {name: torch.ones(view.shape, dtype=torch.bfloat16) for name, view in views.items()}
    save_file(tensors, folder / "head.safetensors")
    config = ERNIE_21B.to_dict() | {"model_type": "ernie4_5_moe"}
    (folder / "config.json").write_text(json.dumps(config))
    return dict.fromkeys(tensors, "head.safetensors"), sum(t.nbytes for t in tensors.values())


def write_base(folder, places, shards):
    embeddings = {"model.embed_tokens.weight": [ERNIE_21B.vocab_size, ERNIE_21B.hidden_size]}
    for shard in range(shards):
        shapes = {
            f"model.layers.{shard}.mlp.experts.{expert}.up_proj.weight": EXPERT
            for expert in range(EXPERTS_PER_SHARD)
        }
        shapes |= {} if shard else embeddings
        places = places | write_sparse(folder / f"base-{shard}.safetensors", shapes)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return sum(path.stat().st_size for path in folder.glob("base-*"))


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(folder):
    """Return the growth in resident memory, mapped files included, and the best times."""
    read_config(folder)  # The imports that it needs are no part of the cost.
    before = resident("VmRSS")
    read_head(folder)
    peak = resident("VmHWM") - before
    times = (
        timeit.repeat(partial(f, folder), number=1, repeat=7) for f in (read_config, read_head)
    )
    return peak, *map(min, times)


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    ratios = []
    with tempfile.TemporaryDirectory() as name:
        places, size = write_head(Path(name))
        print(f"The head is {size / 1e6:.0f} MB.")
        for shards in SHARDS:
            rest = write_base(Path(name), places, shards)
            with multiprocessing.get_context("spawn").Pool(1) as fresh:
                peak, finding, seconds = fresh.apply(measure, [Path(name)])
            ratios.append(peak / size)
            print(
                f"With {rest / 1e9:4.1f} GB of base: peak {peak / 1e6:.0f} MB "
                f"({peak / size:.2f} times the head), {seconds:.2f} s, "
                f"of which {finding * 1e3:.0f} ms to find it"
            )
    if max(ratios) > MAX_RATIO:
        raise SystemExit(f"The peak is above {MAX_RATIO} times the head.")


if __name__ == "__main__":
    main()
