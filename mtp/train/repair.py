"""Starting from a head that is already trained, as after a fine-tune of its base."""

import warnings
from dataclasses import replace

from transformers import PreTrainedModel

from mtp.checkpoint.loading import load_head
from mtp.head.module import Head


def continued_head(base: PreTrainedModel, fresh: Head, source: str) -> Head:
    """Return the head in `source`, in the precision of `fresh` and belonging to its base."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* was made for a base whose weights differ")
        stored = load_head(base, source)
    if len(stored.layers) > 1:
        warnings.warn(
            f"{source} has {len(stored.layers)} layers. The first is trained to make every draft, "
            "and the new head holds only that one.",
            stacklevel=1,
        )
    config = replace(
        stored.config,
        num_nextn_predict_layers=1,
        base_model=fresh.config.base_model,
        base_fingerprint=fresh.config.base_fingerprint,
    )
    head, weights = Head(config, fresh.embeddings, fresh.output), stored.state_dict()
    head.load_state_dict({name: weights[name] for name in head.state_dict()})
    return head
