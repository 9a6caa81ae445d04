"""Decode with every causal and image-text class of transformers, with drafts and without.

python -m bench.sweep [CLASS ...]
"""

import argparse
import inspect
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from itertools import chain, product
from typing import Any

import torch
import transformers

import mtp
from bench.tiny_classes import VOCAB, build, generating_classes
from mtp.errors import first_line
from mtp.target.abilities import why_no_drafts
from mtp.target.checks import relative_error

DRAFTS, SOME, PLAIN = "drafts", "drafts for some", "decodes plainly"
UNBUILT, WRONG = "can't be built", "WRONG"
_WORDS = [5, 6, 7]  # With so few, a random head and lookup are often right.
_COMMON = {
    "max_new_tokens": 16,
    "suppress_tokens": [token for token in range(VOCAB) if token not in _WORDS],
    "eos_token_id": None,
    "forced_eos_token_id": None,
    "pad_token_id": 0,
    "num_beams": 1,
    # Logits show a fault long before it changes a token.
    "return_dict_in_generate": True,
    "output_logits": True,
    "do_sample": True,
}


def text_requests() -> dict[str, dict[str, Any]]:
    ids = torch.tensor(_WORDS)[torch.randint(3, (3, 9), generator=torch.Generator().manual_seed(0))]
    mask = (torch.arange(9) >= torch.tensor([[3], [0], [6]])).long()
    return {
        "one row": {"input_ids": ids[:1], "attention_mask": mask[1:2]},
        "a batch": {"input_ids": ids * mask, "attention_mask": mask},
    }


def image_requests(base: Any) -> Iterator[dict[str, Any]]:
    """Try the usual ways of giving an image of 4 by 4 patches, for lack of a processor."""
    vision, generator = (
        getattr(base.config, "vision_config", None),
        torch.Generator().manual_seed(0),
    )
    if type(patch := getattr(vision, "patch_size", None)) is not int:
        return
    token = getattr(base.config, "image_token_id", None) or _WORDS[0]
    side, size = 4 * patch, 3 * getattr(vision, "temporal_patch_size", 1) * patch**2
    whole, sizes = torch.randn(1, 3, side, side, generator=generator), torch.tensor([[side, side]])
    patches = torch.randn(16, size, generator=generator)
    layouts = [
        {"pixel_values": patches, "image_grid_thw": torch.tensor([[1, 4, 4]])},
        {"pixel_values": whole},
        {"pixel_values": whole[None]},
        {"pixel_values": whole, "image_sizes": sizes},
    ]
    taken = inspect.signature(base.forward).parameters
    kinds = [name for name in ("mm_token_type_ids", "token_type_ids") if name in taken]
    for pixels, count, types in product(layouts, (4, 16, 17), [*kinds, None]):
        ids = torch.tensor([[*_WORDS, *[token] * count, *_WORDS, *_WORDS[::-1]]])
        marks = {types: (ids == token).long()} if types else {}
        yield {"input_ids": ids, "attention_mask": torch.ones_like(ids), **pixels, **marks}


def random_head(base: Any) -> mtp.Head | None:
    if why_no_drafts(base):
        return None
    embeddings, output = base.get_input_embeddings(), base.get_output_embeddings()
    weights = [getattr(layer, "weight", None) for layer in (embeddings, output)]
    if any(weight is None for weight in weights) or weights[0].shape != weights[1].shape:
        return None
    vocabulary, hidden = weights[0].shape
    sizes = {"intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = mtp.HeadConfig(vocab_size=vocabulary, hidden_size=hidden, head_dim=8, **sizes)
    head = mtp.Head(config, *weights, torch.ones(hidden))
    head.set_draft_vocab(_WORDS)
    return head


def decode(base: Any, request: dict[str, Any], **more: Any) -> Any:
    torch.manual_seed(1)
    output = base.generate(**request, **_COMMON, **more)
    assert output.logits[-1].isfinite().any(), "the logits are not finite"
    return output


def compare(base: Any, request: dict[str, Any], plain: Any) -> str:
    """Return why the request is decoded plainly, if it is."""
    decoder = mtp.decoder(random_head(base), tree_size=5)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours = decode(base, request, custom_generate=decoder)
    assert ours.sequences.tolist() == plain.sequences.tolist(), "the text differs"
    error = relative_error(torch.stack(ours.logits), torch.stack(plain.logits))
    assert error < 1e-4, f"the logits differ by {error:.2g}"
    reason = decoder.stats.plain_reason
    said = sum("without drafts" in str(warning.message) for warning in caught)
    assert said == bool(reason), f"it warned {said} times"
    assert reason or sum(decoder.stats.accepted), "no draft was accepted"
    return reason


def outcome(name: str, **settings: Any) -> tuple[str, dict[str, str]]:
    """Return how the class fares, and for each request that it serves, what rules drafts out."""
    try:
        base = build(name, **settings)
    except Exception as error:
        return UNBUILT, {type(error).__name__: first_line(error)}
    reasons, failures = {}, {}
    images = (("an image", request) for request in image_requests(base))
    for kind, request in chain(text_requests().items(), images):
        if kind in reasons:
            break
        try:
            plain = decode(base, request)
        except Exception as error:
            failures[kind] = f"{type(error).__name__}: {first_line(error)}"
            continue
        try:
            reasons[kind] = compare(base, request, plain)
        except Exception as error:
            return WRONG, {kind: f"{type(error).__name__}: {first_line(error)}"}
    if not reasons:
        return UNBUILT, failures
    return PLAIN if all(reasons.values()) else SOME if any(reasons.values()) else DRAFTS, reasons


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("classes", nargs="*", default=list(generating_classes()))
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    counts: Counter[str] = Counter()
    for name in parser.parse_args().classes:
        kind, reasons = outcome(name)
        counts[kind] += 1
        counts["that draft after an image"] += reasons.get("an image") == ""
        why = "; ".join(f"{request}: {reason or 'drafts'}" for request, reason in reasons.items())
        print(f"{name:48}{kind:18}{why}", flush=True)
    print(f"transformers {transformers.__version__}:", *(f"{k}: {n};" for k, n in counts.items()))
    sys.exit(bool(counts[WRONG]))


if __name__ == "__main__":
    main()
