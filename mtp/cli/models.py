"""The models that a command's arguments name: ours, and the one that plain decoding runs on."""

import argparse
import logging
from functools import cached_property

import huggingface_hub
import torch
import transformers
from huggingface_hub.utils.tqdm import enable_progress_bars
from transformers import PreTrainedModel

from mtp.draft.loading import expecting_a_model
from mtp.engine.runtime import runtime_for
from mtp.generation.narrow import load_narrow
from mtp.model.linear import format_shares, is_quantized
from mtp.model.loading import Loaded, is_gguf, load_model
from mtp.model.spec import ModelSpec
from mtp_kernels.threads import limit_default_threads

# A generation config may store these, but a command chooses how to decode and what it gets back.
_OVERRIDDEN = (
    *("num_beams", "num_return_sequences", "constraints", "force_words_ids", "penalty_alpha"),
    *("dola_layers", "prompt_lookup_num_tokens", "max_matching_ngram_size", "use_mtp"),
    *("assistant_early_exit", "cache_implementation", "cache_config", "token_healing", "max_time"),
    *("return_dict_in_generate", "output_attentions", "output_hidden_states"),
    *("output_scores", "output_logits"),
)


class Models:
    def __init__(self, spec: ModelSpec, may_be_narrow: bool = True) -> None:
        with expecting_a_model(spec):
            self.spec, narrow = spec, load_narrow(spec) if may_be_narrow else None
        self.is_narrow = narrow is not None
        self.ours, self.tokenizer = _for_commands(narrow) if narrow else load_base(spec)
        # The method whose text ours should be. A quantised model's own forward has transformers'
        # attention, and rounding activations can turn its last bits into another token.
        self.reference = "ours:0" if is_quantized(self.ours) else "plain"

    @cached_property
    def plain(self) -> PreTrainedModel:
        return load_base(self.spec)[0] if self.is_narrow else self.ours

    def warm_up(self) -> None:
        """Load the kernels and check them, so that no answer's speed includes that."""
        runtime_for(self.ours).obstacle(self.ours)

    def precision(self) -> dict[str, str]:
        """Name the precision of plain decoding, and of our weights."""
        own = str(self.ours.dtype).removeprefix("torch.")
        held = "+".join(format_shares(self.ours)) or own
        return {"dtype": "float32" if self.is_narrow else own, "weights_dtype": held}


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


def load_base(spec: ModelSpec) -> Loaded:
    with expecting_a_model(spec):
        return _for_commands(load_model(spec))


def refuse_quantized(spec: ModelSpec, command: str, remedy: str) -> None:
    """End a command that takes neither a GGUF nor --quantize."""
    if spec.quantize or is_gguf(spec):
        what = "--quantize" if spec.quantize else "a GGUF"
        raise ValueError(f"{command} can't take {what}; {remedy}")


def _for_commands(loaded: Loaded) -> Loaded:
    config = loaded[0].generation_config
    for name in _OVERRIDDEN:
        if hasattr(config, name):
            setattr(config, name, None)
    return loaded
