"""Whether two models mean the same by a token id."""

from typing import Unpack

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from mtp.checkpoint.gguf.finding import SOURCE_ATTRIBUTE
from mtp.checkpoint.location import HubOptions
from mtp.errors import CheckpointError
from mtp.model.gguf import gguf_tokenizer
from mtp.model.loading import load_tokenizer
from mtp.model.spec import ModelSpec


def tokenizer_of(
    model: PreTrainedModel, trust_remote_code: bool, **hub: Unpack[HubOptions]
) -> PreTrainedTokenizerBase:
    """Load it from where the model came from, or raise an `OSError` or a `ValueError`."""
    hub["subfolder"] = None
    if found := getattr(model, SOURCE_ATTRIBUTE, None):
        return gguf_tokenizer(found.pinned(**hub))
    if not model.name_or_path:
        raise ValueError(f"a {type(model).__name__} that was built in memory has no tokenizer")
    revision = getattr(model.config, "_commit_hash", None)
    return load_tokenizer(
        ModelSpec(
            model.name_or_path, revision=revision, trust_remote_code=trust_remote_code, hub=hub
        )
    )


def check_tokens(name: str, small: PreTrainedTokenizerBase, base: PreTrainedTokenizerBase) -> None:
    """Added tokens, and ids that only one of them has, cost a few drafts at most."""
    own, wanted = _ordinary_tokens(small), _ordinary_tokens(base)
    common = own.keys() & wanted.keys()
    if differing := [number for number in common if own[number] != wanted[number]]:
        first = min(differing)
        raise CheckpointError(
            f"{name} has other tokens than {base.name_or_path}, so it can't draft for it: "
            f"{len(differing):,} of {len(common):,} differ, such as id {first}, which is "
            f"{own[first]!r} there and {wanted[first]!r} in the main model. Give a smaller model "
            "of the main model's family"
        )


def _ordinary_tokens(tokenizer: PreTrainedTokenizerBase) -> dict[int, str]:
    added = set(tokenizer.added_tokens_decoder)
    return {number: token for token, number in tokenizer.get_vocab().items() if number not in added}
