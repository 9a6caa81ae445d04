"""What a user did to a model, where that is why the fused target refuses it, and the remedy."""

from typing import Any

from torch import nn

_QUANTISERS = {  # by how their modules' names begin
    "bitsandbytes.": "bitsandbytes",
    "torchao.": "torchao",
    "torch.ao.": "torch.ao",
    "optimum.quanto.": "Quanto",
    "hqq.": "HQQ",
    "awq.": "AWQ",
    "gptqmodel.": "GPTQ",
}
ADAPTER = (
    "it has a PEFT adapter, such as LoRA, that isn't merged into its weights; merge it with "
    "merge_and_unload() or `mtp bundle`"
)


def known_cause(base: nn.Module, module: Any) -> str | None:
    """Explain a part of the base that doesn't run its family's code, if a usual library did it."""
    if not isinstance(module, nn.Module):
        return None
    homes = [type(part).__module__ for part in (module, *module.parameters(recurse=False))]
    if homes[0].startswith("peft."):
        return ADAPTER
    if quantiser := _quantiser(base, homes):
        return (
            f"it is quantised by {quantiser}, whose layers our kernels don't read; load the "
            "original checkpoint with --quantize or mtp.load(..., quantize=...), or a GGUF file"
        )
    if hasattr(module, "_hf_hook"):
        return (
            "a device map has spread or offloaded its weights; load it onto one device, quantised "
            "if it doesn't fit"
        )
    if hasattr(module, "_orig_mod") or hasattr(module.forward, "_torchdynamo_orig_callable"):
        return "torch.compile has wrapped its code; leave that out, as our kernels take its place"
    return None


def _quantiser(base: nn.Module, homes: list[str]) -> str | None:
    for start, name in _QUANTISERS.items():
        if any(home.startswith(start) for home in homes):
            return name
    if not getattr(base, "is_quantized", False):
        return None
    method = getattr(base, "quantization_method", "another library")
    return str(getattr(method, "value", method))
