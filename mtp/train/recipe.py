"""A run's hyperparameters. They are saved with it, and hold for as long as it is resumed."""

from dataclasses import dataclass, replace

DRAFT_VOCAB_SIZE = 16384


@dataclass(frozen=True, kw_only=True)
class Recipe:
    # A new head. With so large a base, most of a key doesn't turn within a prompt, and matches
    # by content at any distance.
    rope_theta: float = 1e12
    start_tokens: int = 36_000  # for the regression that gives the first weights
    draft_vocab_size: int = DRAFT_VOCAB_SIZE

    # For each draft step, the share of a row's positions that it trains on. A later draft matters
    # only where the earlier ones were right, so most chains can be dropped.
    step_shares: tuple[float, ...] = (0.75, 0.25, 0.125)
    candidate_tokens: int = 4096  # the most frequent ones, which the logits always cover
    # A draft is right only if it is the base's choice, so the likeliest tokens get extra weight.
    teacher_temperature: float = 0.7
    # Predicting the base's next state also teaches the tokens that are too rare to be candidates.
    state_weight: float = 2.0
    # Above zero, a new head starts with attention that copies, and the loss keeps it doing so.
    copying_weight: float = 0.3
    longest_jump: int = 2048  # in a row's positions

    learning_rate: float = 3e-3
    # For a head that is already trained, which full steps would undo before they improved it.
    adapting_rate: float = 6e-4
    weight_decay: float = 0.1
    warmup_steps: int = 10
    decay_share: float = 0.7  # The learning rate falls to zero over this last part of the run.
    # A batch is made of several microbatches, so that it mixes shards and its logits stay small.
    microbatch_tokens: int = 768
    microbatches: int = 4

    def for_adapting(self, has_copying: bool) -> "Recipe":
        """Steering attention that was never started to copy would harm it."""
        copying_weight = self.copying_weight if has_copying else 0.0
        return replace(self, learning_rate=self.adapting_rate, copying_weight=copying_weight)
