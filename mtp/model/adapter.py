"""Applying a PEFT adapter to its loaded base."""

from transformers import PreTrainedModel

from mtp.checkpoint.files import Checkpoint
from mtp.checkpoint.schemes import unwrapped
from mtp.model.failures import explained
from mtp.model.spec import hub_arguments

_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


def apply_adapter(base: PreTrainedModel, adapter: Checkpoint, tokens: int) -> None:
    with explained(adapter.source, "a PEFT adapter"):
        _restore_vocabulary(base, adapter, tokens)
        loaded = base.load_adapter(adapter.model, adapter_kwargs=hub_arguments(adapter))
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
