"""Starting from a head that is already trained, as after a fine-tune of its base."""

import warnings
from dataclasses import replace

from transformers import PreTrainedModel

from mtp.checkpoint.loading import load_head
from mtp.checkpoint.shipped import shipped_head
from mtp.head.module import Head


def head_source(init: str) -> str:
    """A model for which we ship a head stands for that head."""
    return str(shipped_head(init) or init)


def continued_head(base: PreTrainedModel, fresh: Head, source: str) -> Head:
    """Return the head in `source`, in the precision of `fresh` and belonging to its base."""
    with warnings.catch_warnings():
        # That is expected of a fine-tune. An unrelated base's head still gets its warning.
        warnings.filterwarnings("ignore", ".* was made for a base whose weights differ from")
        stored = load_head(base, head_source(source))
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
