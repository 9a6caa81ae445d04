"""What a run will take, from the base's config alone."""

from dataclasses import dataclass, replace

from transformers import PreTrainedModel

from mtp.checkpoint.layout import empty_head
from mtp.checkpoint.reading import read_config
from mtp.checkpoint.settings import block_fields
from mtp.errors import CheckpointError
from mtp.head.config import HeadConfig
from mtp.target.runner import attention_windows
from mtp.train.corpus import STATE_DTYPE
from mtp.train.encoding import ROW_TOKENS
from mtp.train.fitting import SAVED_DTYPE
from mtp.train.jobs import SHARD_SHAPES
from mtp.train.loss import STEP_SHARES
from mtp.train.pieces import PIECE_TOKENS
from mtp.train.repair import head_source
from mtp.train.settings import Settings
from mtp.train.start import head_config
from mtp.train.trainer import CANDIDATE_TOKENS, START_TOKENS

_FP32 = 4
_TOKEN_BYTES = 5  # an id, and whether it was written
_RUNTIME_BYTES = 600e6  # Python, torch and transformers, or a GPU's context
_FOUR_BIT_BYTES = 0.5625  # with a scale for each block of 64


@dataclass(frozen=True)
class Estimate:
    """Sizes are in bytes."""

    parameters: int
    head_file: float
    base: float
    writing_memory: float
    training_memory: float
    states: float
    disk: float


def estimate(base: PreTrainedModel, settings: Settings, in_4bit: bool) -> Estimate:
    """`base` needs no weights. Without a number of tokens, the states are taken at their limit."""
    windows, text_config = attention_windows(base), base.config.get_text_config()
    output, embeddings = base.get_output_embeddings().weight, base.get_input_embeddings().weight
    config = head_config(text_config, *output.shape)
    if settings.init is not None:
        config = replace(read_config(head_source(settings.init)), num_nextn_predict_layers=1)
        if config.hidden_size != output.shape[1]:
            raise CheckpointError(
                f"{settings.init} was made for a base of hidden size {config.hidden_size}, but "
                f"this one has {output.shape[1]}; leave out --init"
            )
    parameters = sum(parameter.numel() for parameter in empty_head(config).parameters())

    size, shared = base.dtype.itemsize, output.numel() * (1 if embeddings is output else 2)
    layers = base.num_parameters() - shared
    weights = shared * size + layers * (_FOUR_BIT_BYTES if in_4bit else size)
    # The head trains against fp32 copies of the matrices that it shares.
    always = _RUNTIME_BYTES + weights + _FP32 * (parameters + (shared if size < _FP32 else 0))

    block = block_fields(text_config, config.vocab_size, text_config.hidden_size)
    cache = 2 * len(windows) * block["num_key_value_heads"] * block["head_dim"]
    state = config.hidden_size * STATE_DTYPE.itemsize
    tokens = settings.tokens or settings.max_state_bytes / state
    batch = min(tokens, max(rows * length for rows, length in SHARD_SHAPES))
    states = min(tokens * state, settings.max_state_bytes)
    head_file = parameters * SAVED_DTYPE.itemsize
    saved_state = 2 * _FP32 * parameters + head_file  # weights, momentum and the best weights
    length = min(ROW_TOKENS, config.max_position_embeddings) if settings.data else 0
    return Estimate(
        parameters=parameters,
        head_file=head_file,
        base=weights,
        writing_memory=always + batch * (cache * size + 2 * state),
        training_memory=always + _FP32 * _training_values(config, parameters, tokens, length),
        states=states,
        # The state is there twice while it is replaced.
        disk=states + tokens * _TOKEN_BYTES + 2 * saved_state + head_file,
    )


def _training_values(config: HeadConfig, parameters: int, tokens: float, length: int) -> float:
    """Count the numbers that the hungriest stage of training holds, beyond the head's weights."""
    hidden, inner = config.hidden_size, config.intermediate_size
    piece = max(PIECE_TOKENS, length)
    regression = 18 * hidden * min(tokens, START_TOKENS) + 4 * (2 * hidden) ** 2
    scores = config.num_attention_heads * piece
    per_draft = 20 * hidden + 5 * inner + 3 * scores + 4 * (CANDIDATE_TOKENS + piece)
    activations = sum(STEP_SHARES) * piece * per_draft
    orthogonalising = 4 * 2 * inner * hidden
    measuring = 2 * piece * config.vocab_size
    # Gradients and momentum.
    return max(regression, 2 * parameters + max(activations, orthogonalising, measuring))
