"""Finding transformers' parameters among a GGUF's tensors, and undoing the converter's changes."""

import re
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from mtp.checkpoint.gguf.architectures import LAYER_NAMES, OUTER_NAMES, architecture_of
from mtp.checkpoint.gguf.file import GgufFile
from mtp.checkpoint.gguf.header import StoredTensor
from mtp.checkpoint.gguf.settings import read_settings
from mtp.checkpoint.gguf.tensors import Order, finite, read_floats, read_matrix

_IN_BLOCK = re.compile(r"blk\.(\d{1,9})\.(.+)")
_PERMUTED = ("attn_q", "attn_k")
# Their last rows go by value head: one row for each head, or one for each of its dimensions.
_ROW_PER_HEAD = ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta")
_ROWS_PER_HEAD = ("attn_qkv", "attn_gate", "ssm_conv1d")


def in_block(name: str) -> tuple[int, str]:
    """Part a tensor's name into its block's number, or -1, and the rest."""
    return (int(found[1]), found[2]) if (found := _IN_BLOCK.fullmatch(name)) else (-1, name)


def renamed(name: str, names: Mapping[str, str]) -> str | None:
    module, _, kind = name.rpartition(".")
    return names.get(name) or (f"{names[module]}.{kind}" if module in names else None)


class Parameters:
    def __init__(self, file: GgufFile) -> None:
        self.architecture, self.settings = architecture_of(file), read_settings(file)
        self.layer_names = LAYER_NAMES | dict(self.architecture.names)
        # As if the converter had merged no matrices, but for the experts'.
        self.tensors = {part.name: part for t in file.tensors.values() for part in self._parts(t)}

    def stored_name(self, parameter: str) -> str:
        if in_layer := re.fullmatch(r"model\.layers\.(\d+)\.(.+)", parameter):
            return f"blk.{in_layer[1]}.{renamed(in_layer[2], self.layer_names) or in_layer[2]}"
        return renamed(parameter, OUTER_NAMES) or parameter

    def floats(self, stored: StoredTensor) -> Tensor:
        """Read a tensor of any type as fp32."""
        values, name = read_floats(stored), in_block(stored.name)[1]
        if (order := self._order(stored)) is not None:
            values = values[order]
        if name == "ssm_a":
            return finite(stored, (-values).log())
        is_gain = name.endswith("norm.weight") and name != "ssm_norm.weight"
        return values - 1 if is_gain and self.architecture.adds_one_to_gains else values

    def matrix(self, stored: StoredTensor, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Read a matrix as it is stored. Its columns keep the file's order."""
        return read_matrix(stored, dtype, device, self._order(stored))

    def _order(self, stored: StoredTensor) -> Order | None:
        settings, rows = self.settings, np.arange(stored.shape[0])
        module = in_block(stored.name)[1].partition(".")[0]
        if self.architecture.is_permuted and module in _PERMUTED:
            return rows.reshape(-1, settings["head_dim"] // 2, 2).swapaxes(1, 2).ravel()
        if self.architecture.tiles_value_heads and module in _ROW_PER_HEAD + _ROWS_PER_HEAD:
            size = 1 if module in _ROW_PER_HEAD else settings["linear_value_head_dim"]
            start = len(rows) - size * settings["linear_num_value_heads"]
            heads = rows[start:].reshape(-1, settings["linear_num_key_heads"], size)
            rows[start:] = heads.swapaxes(0, 1).flatten()
            return rows
        return None

    def _parts(self, stored: StoredTensor) -> list[StoredTensor]:
        settings, (layer, name) = self.settings, in_block(stored.name)
        module, _, kind = name.partition(".")
        value_heads = settings.get("linear_num_value_heads", 0)
        merges: dict[str, tuple[tuple[str, ...], list[int]]]  # the parts, and all but one size
        if "linear_attention" in settings.get("layer_types", ())[layer : layer + 1]:
            values = value_heads * settings["linear_value_head_dim"]
            merges = {
                "attn_qkv_gate": (("attn_qkv", "attn_gate"), [values]),
                "ssm_beta_alpha": (("ssm_beta", "ssm_alpha"), [value_heads]),
            }
        else:
            keys = settings["num_key_value_heads"] * settings["head_dim"]
            merges = {"attn_qkv": (("attn_q", "attn_k", "attn_v"), [keys, keys])}
        if module not in merges:
            return [stored]
        modules, last_sizes = merges[module]
        if (start := stored.shape[0] - sum(last_sizes)) <= 0:
            return [stored]
        ends = np.cumsum([0, start, *last_sizes]).tolist()
        names = (f"blk.{layer}.{part}.{kind}" for part in modules)
        return list(map(stored.part, names, ends, ends[1:]))
