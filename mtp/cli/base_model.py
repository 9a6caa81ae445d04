"""Loading the base that a command names, with a short message for each way that can fail."""

import argparse
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from huggingface_hub.utils.tqdm import enable_progress_bars
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from mtp.checkpoint.files import Checkpoint
from mtp.checkpoint.location import Repository
from mtp.checkpoint.schemes import head_tensors, unwrapped
from mtp.checkpoint.settings import folder_config
from mtp.cli.device_map import device_map_options
from mtp.errors import first_line

_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")
# A generation config may store these, but a command chooses how to decode and what it gets back.
_OVERRIDDEN = (
    *("num_beams", "num_return_sequences", "constraints", "force_words_ids", "penalty_alpha"),
    *("dola_layers", "prompt_lookup_num_tokens", "max_matching_ngram_size", "use_mtp"),
    *("assistant_early_exit", "cache_implementation", "cache_config", "token_healing", "max_time"),
    *("return_dict_in_generate", "output_attentions", "output_hidden_states"),
    *("output_scores", "output_logits"),
)
# In place of messages that name Python arguments, or point to a report that isn't shown.
_CAUSES = {
    "trust_remote_code": "it needs its own Python code; read that, and then pass "
    "--trust-remote-code",
    "ignore_mismatched_sizes": "its tensors have other shapes than the config gives; if the "
    "vocabulary was resized, correct vocab_size in config.json",
    "instantiate the backend tokenizer": "it has no tokenizer.json; copy the model's tokenizer "
    "files there, or install sentencepiece or tiktoken if they need that",
}


def load_base(arguments: argparse.Namespace) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Load what the options of `add_base_options` describe."""
    _quieten()
    device = chosen_device(arguments.device)
    named, checkpoint = checkpoints(arguments)
    base = _load_model(checkpoint, arguments, device)
    with_tokenizer = named if any(map(named.folder.has, _TOKENIZER_FILES)) else checkpoint
    tokenizer = load_tokenizer(
        with_tokenizer.model, _commit(with_tokenizer), arguments.trust_remote_code
    )
    if named.adapter:
        _apply_adapter(base, named, len(tokenizer))
    for name in _OVERRIDDEN:
        if hasattr(base.generation_config, name):
            setattr(base.generation_config, name, None)
    return base.eval(), tokenizer


def load_skeleton(arguments: argparse.Namespace) -> PreTrainedModel:
    """Build the base on the meta device from its config alone, in the dtype that it would get."""
    _quieten()
    checkpoint, trust = checkpoints(arguments)[1], arguments.trust_remote_code
    # The device may be one that this machine lacks.
    on_cpu = (arguments.device or chosen_device(None).type).startswith("cpu")
    dtype = arguments.dtype or ("float32" if on_cpu else _stored_dtype(checkpoint))
    with _explained(checkpoint.source, "a causal language model"), torch.device("meta"):
        config = AutoConfig.from_pretrained(
            checkpoint.model, revision=_commit(checkpoint), trust_remote_code=trust
        )
        base: PreTrainedModel = AutoModelForCausalLM.from_config(
            config, dtype=getattr(torch, dtype), trust_remote_code=trust
        )
    return base


def load_tokenizer(name: str, revision: str | None, trust: bool) -> PreTrainedTokenizerBase:
    _quieten()
    with _explained(name, "a tokenizer"):
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            name, revision=revision, trust_remote_code=trust
        )
    # Without its files, transformers may build a tokenizer that knows only special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise ValueError(f"{name} has no tokenizer; copy the model's tokenizer files there")
    return tokenizer


def checkpoints(arguments: argparse.Namespace) -> tuple[Checkpoint, Checkpoint]:
    """Return what the command names, and the whole model: for an adapter, its base."""
    named = checkpoint = Checkpoint(arguments.model, arguments.revision)
    if Path(arguments.model).expanduser().is_file():
        raise ValueError(f"{arguments.model} is a file; give the model's folder")
    if head := folder_config(named):
        raise ValueError(
            f"{arguments.model} is a head; give its base, {head.base_model or 'not recorded'}, "
            "as the model, and the head with --head"
        )
    if adapter := named.adapter:
        _require("a PEFT adapter", "peft", "peft")
        checkpoint = Checkpoint(adapter["base_model_name_or_path"], adapter.get("revision"))
    return named, checkpoint


def _load_model(
    checkpoint: Checkpoint, arguments: argparse.Namespace, device: torch.device
) -> PreTrainedModel:
    dtype = arguments.dtype or ("float32" if device.type == "cpu" else "auto")
    options: dict[str, Any] = {}
    if arguments.load_in_4bit:
        _require("--load-in-4bit", "bitsandbytes", "bitsandbytes", "accelerate")
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=_stored_dtype(checkpoint) if dtype == "auto" else dtype,
        )
    if arguments.device_map is not None:
        _require("--device-map", "accelerate", "accelerate")
        options |= device_map_options(arguments.device_map)
    elif options or "quantization_config" in checkpoint.config:
        options["device_map"] = {"": device}  # Quantised weights can't be moved afterwards.
    with _explained(checkpoint.source, "a causal language model"):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            checkpoint.model,
            revision=_commit(checkpoint),
            dtype=dtype,
            trust_remote_code=arguments.trust_remote_code,
            output_loading_info=True,
            **options,
        )
    base: PreTrainedModel = loaded[0]
    keys = loaded[1]["missing_keys"]
    if missing := sorted(set(keys) - head_tensors(keys).keys()):
        raise ValueError(
            f"{checkpoint.source} lacks {len(missing)} of the base's tensors, such as "
            f"{missing[0]!r}, which would be left random; save the model with save_pretrained"
        )
    if not options:
        torch.nn.Module.to(base, device)
    if arguments.load_in_4bit:
        _warn_of_whole_experts(base)
    # `load_head` looks for the head at this commit, which newer transformers doesn't record.
    base.config._commit_hash = _commit(checkpoint)
    return base


def _warn_of_whole_experts(base: PreTrainedModel) -> None:
    """bitsandbytes replaces linear layers, and most experts are slices of one parameter."""
    named = base.named_parameters()
    if size := sum(p.nbytes for name, p in named if p.ndim == 3 and "expert" in name):
        warnings.warn(
            f"--load-in-4bit leaves this model's experts as they are: {size / 1e9:.2g} GB. "
            "To save memory, load a checkpoint that is already quantised, or use --device-map.",
            stacklevel=1,
        )


def _apply_adapter(base: PreTrainedModel, adapter: Checkpoint, tokens: int) -> None:
    with _explained(adapter.source, "a PEFT adapter"):
        _restore_vocabulary(base, adapter, tokens)
        loaded = base.load_adapter(adapter.model, adapter_kwargs={"revision": _commit(adapter)})
        missing = sorted(getattr(loaded, "missing_keys", ()))
        missing = [name for name in missing if not _load_magnitudes(base, adapter, name)]
    if missing:
        raise ValueError(
            f"{adapter.source} lacks {len(missing)} of the adapter's tensors, such as "
            f"{missing[0]!r}; save it from the model itself, outside any wrapper such as "
            "torch.compile's, and check the base that its config names"
        )


def _load_magnitudes(base: PreTrainedModel, adapter: Checkpoint, name: str) -> bool:
    """transformers doesn't find DoRA's under the name that PEFT stores them by."""
    file, path = _adapter_file(adapter), name.removesuffix(".default.weight")
    if not (file and path.endswith("lora_magnitude_vector")):
        return False
    stored = next((key for key in adapter.header(file) if key.endswith(f".{path}")), None)
    if stored is not None:
        base.get_parameter(name).data.copy_(adapter.read(stored, file))
    return stored is not None


def _adapter_file(adapter: Checkpoint) -> str:
    return next(filter(adapter.folder.has, _ADAPTER_WEIGHTS), "")


def _restore_vocabulary(base: PreTrainedModel, adapter: Checkpoint, tokens: int) -> None:
    """Resize the base as it was for training, going by the embeddings that PEFT then stores."""
    layers = base.get_input_embeddings(), base.get_output_embeddings()
    paths = {unwrapped(f"{path}.weight") for path, layer in base.named_modules() if layer in layers}
    file = _adapter_file(adapter)
    header = adapter.header(file) if file else {}
    stored = [name for name in header if unwrapped(name) in paths]
    size = base.config.get_text_config().vocab_size
    # The tokenizer's length is only a guess: training scripts often pad the embeddings beyond it.
    wanted = header[stored[0]].shape[0] if stored else max(tokens, size)
    if wanted != size:
        base.resize_token_embeddings(wanted, mean_resizing=False)
    # Loading would replace only one side of a tie, and leave the other's new rows random.
    if len(stored) == 1 and ".base_layer." in stored[0]:
        shared = base.get_input_embeddings().weight
        if shared is base.get_output_embeddings().weight:
            shared.data.copy_(adapter.read(stored[0], file))


def _commit(checkpoint: Checkpoint) -> str | None:
    return checkpoint.folder.commit if isinstance(checkpoint.folder, Repository) else None


def _stored_dtype(checkpoint: Checkpoint) -> str:
    return checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype") or "float32"


def _require(feature: str, extra: str, *packages: str) -> None:
    if missing := [name for name in packages if find_spec(name) is None]:
        raise ValueError(
            f"{feature} needs {' and '.join(missing)}; install fused-mtp with its `{extra}` extra"
        )


@contextmanager
def _explained(name: str, kind: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A damaged file, or a model's own code, can raise anything.
        cause = first_line(error)
        if not isinstance(error, ImportError | OSError | RuntimeError | ValueError):
            cause = f"{type(error).__name__}: {cause}"
        cause = next((ours for sign, ours in _CAUSES.items() if sign in str(error)), cause)
        raise ValueError(f"can't load {name} as {kind}: {cause}") from error


def _quieten() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    enable_progress_bars()  # A download can take minutes.
    huggingface_hub.logging.set_verbosity(logging.ERROR)


def chosen_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.empty(1, device=device)
    except (AssertionError, ImportError, RuntimeError) as error:
        raise ValueError(f"this torch can't use device {name!r}; try --device cpu") from error
    return device
