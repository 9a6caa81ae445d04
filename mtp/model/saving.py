"""Keeping `save_pretrained` from writing weights that no reader could load."""

from typing import Any, NoReturn

from transformers import PreTrainedModel
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from mtp.model.delta import SplitProjection
from mtp.model.experts import QuantizedExperts
from mtp_kernels.compact import CompactTensor


class _ReadOnly(HfQuantizer):
    """transformers asks a model's quantiser before it writes any file."""

    def is_serializable(self) -> NoReturn:
        raise ValueError(
            "this model's weights are laid out for fused-mtp's kernels, and can't be saved; keep "
            "the file or checkpoint that mtp.load read them from"
        )

    @property
    def is_trainable(self) -> bool:
        return False


def refuse_saving(model: PreTrainedModel) -> None:
    is_compact = any(isinstance(parameter, CompactTensor) for parameter in model.parameters())
    if is_compact or any(
        isinstance(m, QuantizedExperts | SplitProjection) for m in model.modules()
    ):
        method: Any = "fused-mtp"
        vars(model)["hf_quantizer"] = _ReadOnly(QuantizationConfigMixin(method))
