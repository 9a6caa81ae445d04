"""Heads that we know of and can't run, so that they are refused by name."""

from typing import NamedTuple


class Unsupported(NamedTuple):
    name: str
    marker: str  # a pattern that finds one of its tensors
    model_type: str  # a prefix, which tells apart families with the same names
    reason: str


# A tensor of some head, under the names that most families have chosen from.
ANY_HEAD = r"(?:^|\.)mtp\.|\.(?:enorm|hnorm|eh_proj)\."
_INDEXER = "its attention is sparse, by an indexer with a cache of its own"
_STREAMS = "it takes several residual streams, where a head takes one state"

UNSUPPORTED = (
    Unsupported("DeepSeek-V3.2", ANY_HEAD, "deepseek_v32", _INDEXER),
    Unsupported("GLM-5", ANY_HEAD, "glm_moe_dsa", _INDEXER),
    Unsupported("DeepSeek-V4", ANY_HEAD, "deepseek_v4", _STREAMS),
    Unsupported("Qwen4", r"^mtp\.fc_hidden\.", "", _STREAMS),
    Unsupported(
        "Nemotron", ANY_HEAD, "nemotron_h", "its attention and experts are separate layers"
    ),
    Unsupported("Gemma 4's assistant", r"^pre_projection\.", "", "it reads the model's own cache"),
    Unsupported(
        "EAGLE",
        r"^(?:fc\.weight$|midlayer\.|d2t$)",
        "",
        "it joins its inputs in another way than an MTP head",
    ),
)
