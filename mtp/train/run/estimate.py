"""What a run will take, from the base's config alone."""

from dataclasses import dataclass, replace

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from mtp.checkpoint.finding import find_head
from mtp.checkpoint.layout import empty_head
from mtp.checkpoint.settings import block_fields
from mtp.errors import CheckpointError
from mtp.head.config import HeadConfig
from mtp.target.abilities import why_no_drafts
from mtp.train.corpus.encoding import ROW_TOKENS
from mtp.train.corpus.jobs import SHARD_SHAPES
from mtp.train.corpus.passes import no_use_for_a_head
from mtp.train.corpus.shards import STATE_DTYPE
from mtp.train.run.loop import SAVED_DTYPE
from mtp.train.run.trainer import is_trained
from mtp.train.settings import Settings
from mtp.train.start import head_config

_FP32 = 4
_TOKEN_BYTES = 5  # an id, and whether it was written
_RUNTIME_BYTES = 600e6  # Python, torch and transformers, or a GPU's context
_FOUR_BIT_BYTES = 0.5625  # with a scale for each block of 64
_HELD_OUT_TOKENS = 16_000


@dataclass(frozen=True)
class Estimate:
    """Sizes are in bytes."""

    parameters: int
    head_file: float
    base: float
    experts: float  # of the base, which --load-in-4bit leaves as they are
    writing_memory: float
    training_memory: float
    states: float
    disk: float


def check_base(base: PreTrainedModel) -> None:
    """Refuse a base that would never use a head. It needs no weights."""
    if reason := why_no_drafts(base):
        raise no_use_for_a_head(reason)


def estimate(base: PreTrainedModel, settings: Settings, in_4bit: bool) -> Estimate:
    """`base` needs no weights. Without a number of tokens, the states are taken at their limit."""
    check_base(base)
    text_config, output = base.config.get_text_config(), base.get_output_embeddings()
    vocab_size, hidden_size = output.weight.shape
    config = head_config(text_config, vocab_size, hidden_size, settings.recipe)
    if settings.init is not None:
        config = replace(find_head(settings.init).config, num_nextn_predict_layers=1)
        if config.hidden_size != hidden_size:
            raise CheckpointError(
                f"{settings.init} was made for a model of hidden size {config.hidden_size}, but "
                f"this one has {hidden_size}; leave out --init"
            )
    parameters, trained = _count_parameters(config)

    size = base.dtype.itemsize
    # bitsandbytes replaces only these layers.
    linears = (m for m in base.modules() if type(m) in (nn.Linear, Conv1D) and m is not output)
    quantised = sum(linear.get_parameter("weight").numel() for linear in linears) if in_4bit else 0
    weights = (base.num_parameters() - quantised) * size + quantised * _FOUR_BIT_BYTES
    experts = sum(p.numel() for n, p in base.named_parameters() if p.ndim == 3 and "expert" in n)
    always = _RUNTIME_BYTES + weights + _FP32 * parameters

    block = block_fields(text_config, config.vocab_size, text_config.hidden_size)
    kinds = (
        getattr(text_config, "layer_types", None) or ["attention"] * text_config.num_hidden_layers
    )
    layers = sum(kind not in ("linear_attention", "conv", "mamba") for kind in kinds)
    cache = 2 * layers * block["num_key_value_heads"] * block["head_dim"]
    state = config.hidden_size * STATE_DTYPE.itemsize
    tokens = settings.tokens or settings.max_state_bytes / state
    batch = min(tokens, max(rows * length for rows, length in SHARD_SHAPES))
    states = min(tokens * state, settings.max_state_bytes)
    head_file = parameters * SAVED_DTYPE.itemsize
    # Weights and momentum, the best weights, and those that it started from.
    saved_state = _FP32 * (parameters + trained) + head_file * (1 + (settings.init is not None))
    return Estimate(
        parameters=parameters,
        head_file=head_file,
        base=weights,
        experts=experts * size,
        writing_memory=always + batch * (cache * size + 2 * state),
        training_memory=always + training_bytes(config, settings),
        states=states,
        # The state is there twice while it is replaced.
        disk=states + tokens * _TOKEN_BYTES + 2 * saved_state + head_file,
    )


def training_bytes(config: HeadConfig, settings: Settings) -> float:
    """Return what the hungriest stage of training holds, beside the base and the head."""
    hidden, inner, recipe = config.hidden_size, config.intermediate_size, settings.recipe
    parameters, trained = _count_parameters(config)
    corpus = settings.tokens or recipe.start_tokens
    length = min(ROW_TOKENS, config.max_position_embeddings) if settings.data else 0
    tokens = max(recipe.microbatch_tokens, length)
    # The sample's states, and its moments with the room that their decompositions take.
    regression = hidden * min(corpus, recipe.start_tokens) + 8 * (2 * hidden) ** 2
    scores = config.num_key_value_heads * tokens
    per_draft = 20 * hidden + 5 * inner + 3 * scores + 4 * (recipe.candidate_tokens + tokens)
    candidates = min(recipe.candidate_tokens + tokens, config.vocab_size)
    activations = sum(recipe.step_shares) * tokens * per_draft + candidates * hidden
    orthogonalising = 3 * 2 * inner * hidden
    stepping = 2 * trained + max(activations, orthogonalising)  # with gradients and momentum
    comparing = parameters if settings.init else regression
    return _FP32 * (hidden * min(corpus, _HELD_OUT_TOKENS) + max(stepping, comparing))


def _count_parameters(config: HeadConfig) -> tuple[int, int]:
    """Count all of a head's, and those that are trained."""
    parameters = list(empty_head(config).parameters())
    return sum(p.numel() for p in parameters), sum(p.numel() for p in parameters if is_trained(p))
