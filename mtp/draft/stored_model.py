"""A whole model's files, and loading it to draft for a larger one."""

import copy
import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from mtp.checkpoint.files import Checkpoint
from mtp.checkpoint.gguf.file import GgufFile
from mtp.checkpoint.gguf.parameters import Parameters, in_block
from mtp.checkpoint.schemes import head_tensors, layer_numbers
from mtp.checkpoint.settings import text_settings
from mtp.draft.model import output_shape
from mtp.draft.small_model import SmallModel
from mtp.draft.stored import StoredDrafter
from mtp.draft.tokens import check_tokens, tokenizer_of
from mtp.errors import CheckpointError, first_line
from mtp.model.gguf import GgufSource, find_gguf
from mtp.model.linear import is_quantized
from mtp.model.loading import Loaded, load_model, load_tokenizer
from mtp.model.narrow import load_if_fused
from mtp.model.pretrained import empty_model
from mtp.model.spec import ModelSpec
from mtp.target.interface import UndraftableError
from mtp.target.prompts import PromptBatch
from mtp.target.runner import input_device
from mtp.target.selection import Targets

_EXPERT_KEYS = "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"


class Shape(NamedTuple):
    """What an adapter, a vision tower or added tokens leave as it is."""

    layers: int | None
    hidden: int | None
    has_experts: bool

    @classmethod
    def read(cls, setting: Callable[[str], Any]) -> Self:
        has_experts = any(map(setting, _EXPERT_KEYS))
        return cls(setting("num_hidden_layers"), setting("hidden_size"), has_experts)

    @classmethod
    def of(cls, model: PreTrainedModel) -> Self:
        config = model.config.get_text_config()
        return cls.read(lambda key: getattr(config, key, None))


class Size(NamedTuple):
    shape: Shape
    parameters: int

    @classmethod
    def of(cls, model: PreTrainedModel) -> Self:
        if getattr(model, "hf_quantizer", None):  # Packed matrices hide their sizes.
            with torch.device("meta"):
                model = type(model)(copy.deepcopy(model.config))
        return cls(Shape.of(model), model.num_parameters())

    def check_smaller(self, name: str, base: "Size") -> None:
        if self.shape == base.shape or self.parameters >= base.parameters:
            raise CheckpointError(
                f"{name} is no smaller than the main model, so its drafts would save no time: it "
                f"has {self.parameters:,} parameters, against {base.parameters:,}. Give the larger "
                "of the two as the model, and one of about a tenth its size as the head"
            )


class StoredModel:
    """Is like a `StoredDrafter`, but it may be a GGUF or an adapter, and is made for no base."""

    kind = SmallModel.kind

    def __init__(self, spec: ModelSpec, files: Checkpoint | GgufSource) -> None:
        """For an adapter, `files` are its base's."""
        self.spec, self.files = spec, files

    @classmethod
    def find(cls, spec: ModelSpec) -> Self | None:
        """Return None unless the source holds a model's own layers, and not just a head."""
        try:
            if found := find_gguf(spec.source, spec.revision, **spec.hub):
                stored = cls(spec, found)
                return None if stored._gguf.has_only_head else stored
            whole = spec.checkpoints()[1]
            has_layers = layer_numbers(whole.listed.keys() - head_tensors(whole.listed).keys())
            is_eagle = "fc.weight" in whole.listed  # It has layers, which read a base's states.
            return cls(spec, whole) if has_layers and whole.config and not is_eagle else None
        except (OSError, ValueError):  # Looking for a head there has met the same fault.
            return None

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The language model's config."""
        if isinstance(self.files, Checkpoint):
            return dict(text_settings(self.files.config))
        return Parameters(self._gguf).settings

    @property
    def shape(self) -> Shape:
        return Shape.read(self.settings.get)

    @cached_property
    def size(self) -> Size:
        if isinstance(self.files, Checkpoint):
            return Size.of(empty_model(self.files, torch.float32, self.spec.trust_remote_code))
        file, layers = self._gguf, self._gguf.base_layers
        own = (tensor for name, tensor in file.tensors.items() if in_block(name)[0] < layers)
        return Size(self.shape, sum(math.prod(t.shape) for t in own))

    def facts(self) -> dict[str, Any]:
        return {
            "model_type": self.settings.get("model_type"),
            "layers": self.size.shape.layers,
            "hidden_size": self.size.shape.hidden,
            "vocab_size": self.settings.get("vocab_size"),
            "parameters": self.size.parameters,
        }

    def check_against(self, base: "StoredModel") -> None:
        """Make those of `load`'s checks that need no weights."""
        self.size.check_smaller(self.spec.source, base.size)
        check_tokens(self.spec.source, load_tokenizer(self.spec), load_tokenizer(base.spec))

    def check_drafter(self, drafter: StoredDrafter) -> None:
        """As a base. If the config has other names for its sizes, only loading tells."""
        (layers, hidden, _), vocabulary = self.shape, self.settings.get("vocab_size")
        if (
            layers
            and hidden
            and vocabulary
            and (cause := drafter.mismatch(layers, vocabulary, hidden))
        ):
            raise CheckpointError(cause)

    def load(self, base: PreTrainedModel) -> SmallModel:
        self.size.check_smaller(self.spec.source, Size.of(base))
        targets = Targets()
        model, tokenizer = self._beside(base, targets)
        return _checked(model.requires_grad_(False), tokenizer, base, self.spec, targets)

    def _beside(self, base: PreTrainedModel, targets: Targets) -> Loaded:
        device = input_device(base)
        spec = replace(self.spec, device=device, dtype=None if device.type == "cpu" else base.dtype)
        is_plain = isinstance(self.files, Checkpoint) and not (
            "quantization_config" in self.settings or self.is_adapter
        )
        if is_plain and (is_quantized(base) or getattr(base, "hf_quantizer", None)):
            return load_model(replace(spec, quantize="int8"))
        narrow = load_if_fused(spec, lambda model: targets.obstacle(model) is None)
        return narrow or load_model(spec)

    @property
    def is_adapter(self) -> bool:
        return isinstance(self.files, Checkpoint) and self.files.source != self.spec.source

    @cached_property
    def _gguf(self) -> GgufFile:
        assert isinstance(self.files, GgufSource)
        return GgufFile(self.files.paths)


def loaded_model(model: PreTrainedModel, base: PreTrainedModel, spec: ModelSpec) -> SmallModel:
    """The caller's own model stays where and as it is."""
    Size.of(model).check_smaller(spec.source, Size.of(base))
    return _checked(model, None, base, spec, Targets())


def _checked(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase | None,
    base: PreTrainedModel,
    spec: ModelSpec,
    targets: Targets,
) -> SmallModel:
    trust = spec.trust_remote_code
    try:
        own = tokenizer_of(model, trust, **spec.hub) if tokenizer is None else tokenizer
        wanted = tokenizer_of(base, trust, **spec.hub)
    except (OSError, ValueError) as error:
        warnings.warn(
            f"The tokens of {spec.source} can't be compared with the main model's: "
            f"{first_line(error)}. If they differ, its drafts will be rejected. The text is "
            "unaffected.",
            stacklevel=1,
        )
    else:
        check_tokens(spec.source, own, wanted)
    try:
        with torch.inference_mode():
            targets.close(targets.open(model, PromptBatch.of_tokens([[0, 0]]), 1)[0])
    except UndraftableError as error:
        raise CheckpointError(
            f"{spec.source} can't draft, as {error}; give another smaller model"
        ) from error
    shape = output_shape(base)
    small = SmallModel(model, shape[0] if shape else base.config.get_text_config().vocab_size)
    small.targets = targets  # They have made their checks.
    return small
