"""A base as the commands run it: in 16 bits where it can be, and the one for plain decoding."""

from functools import cached_property

from transformers import PreTrainedModel

from mtp.draft.loading import expecting_a_model
from mtp.engine.runtime import runtime_for
from mtp.model.linear import format_shares, is_quantized
from mtp.model.loading import Loaded, load_model
from mtp.model.narrow import load_if_fused
from mtp.model.spec import ModelSpec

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


def load_narrow(spec: ModelSpec) -> Loaded | None:
    """The base's own runtime makes the check, so that its first call needn't."""
    return load_if_fused(spec, lambda base: runtime_for(base).obstacle(base) is None)


def load_base(spec: ModelSpec) -> Loaded:
    with expecting_a_model(spec):
        return _for_commands(load_model(spec))


def _for_commands(loaded: Loaded) -> Loaded:
    config = loaded[0].generation_config
    for name in _OVERRIDDEN:
        if hasattr(config, name):
            setattr(config, name, None)
    return loaded
