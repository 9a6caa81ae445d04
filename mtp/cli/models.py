"""From a command's arguments to the model that they name."""

import argparse
import logging

import huggingface_hub
import torch
import transformers
from huggingface_hub.utils.tqdm import enable_progress_bars

from mtp.model.loading import is_gguf
from mtp.model.spec import ModelSpec
from mtp_kernels.threads import limit_default_threads


def prepare(arguments: argparse.Namespace) -> ModelSpec:
    """Set this process's logging and threads, and return what the arguments say to load."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    enable_progress_bars()  # A download can take minutes.
    huggingface_hub.logging.set_verbosity(logging.ERROR)
    given = vars(arguments)
    limit_default_threads()
    if threads := given.get("threads"):
        torch.set_num_threads(threads)
    names = "quantize", "device", "device_map", "revision", "trust_remote_code", "load_in_4bit"
    return ModelSpec(
        given.get("model", given.get("checkpoint", "")),
        dtype=arguments.dtype and getattr(torch, arguments.dtype),
        **{name: given[name] for name in names if name in given},
    )


def refuse_quantized(spec: ModelSpec, command: str, remedy: str) -> None:
    """End a command that takes neither a GGUF nor --quantize."""
    if spec.quantize or is_gguf(spec):
        what = "--quantize" if spec.quantize else "a GGUF"
        raise ValueError(f"{command} can't take {what}; {remedy}")
