"""Peak memory of a process that decodes with the head, beside one that decodes plainly (Linux)."""

import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor

import torch

import mtp
from bench import hardware, prompts
from mtp.cli.base_model import load_base


def peak_megabytes(arguments, with_head):
    base, tokenizer = load_base(arguments)
    head = mtp.load_head(base, arguments.head) if with_head else None
    for _, ids in prompts.sample(arguments, tokenizer, base.device):
        options = {"max_new_tokens": arguments.max_new_tokens, "do_sample": False}
        options["attention_mask"] = torch.ones_like(ids)
        mtp.generate(base, head, ids, **options) if with_head else base.generate(ids, **options)
    if base.device.type == "cuda":
        return torch.cuda.max_memory_allocated(base.device) / 1e6, base.device
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6, base.device


def main():
    arguments = prompts.parser(__doc__).parse_args()
    fresh = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, fresh, max_tasks_per_child=1) as pool:
        (plain, device), (ours, _) = pool.map(peak_megabytes, [arguments] * 2, [False, True])
    print(hardware.describe(device))
    print(f"Peak memory: plain {plain:.0f} MB, with the head {ours:.0f} MB: {ours - plain:+.0f} MB")


if __name__ == "__main__":
    main()
