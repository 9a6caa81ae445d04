"""Finding a head among a checkpoint's tensors, and telling its family."""

import re
from collections.abc import Collection, Iterable

from mtp.errors import CheckpointError
from mtp.head.families import FAMILIES
from mtp.head.families.family import Family
from mtp.head.families.unsupported import ANY_HEAD, UNSUPPORTED
from mtp.head.names import Names

# What wrapping a model adds to its tensors' names: at their start, and at any depth.
_OUTER = re.compile(r"^(?:(?:base_model|decoder|language_model|model|module|transformer)\.)+")
_INNER = re.compile(
    r"\b(?:_checkpoint_wrapped_module|_fsdp_wrapped_module|_orig_mod|base_layer)\.",
)


def unwrapped(name: str) -> str:
    return _OUTER.sub("", _INNER.sub("", name))


def is_named(name: str, plain: str) -> bool:
    # The first test spares the patterns most of a checkpoint's many thousand names.
    return plain.partition(".")[0] in name and unwrapped(name) == plain


def layer_numbers(tensors: Iterable[str]) -> set[int]:
    return {int(found[1]) for name in tensors if (found := re.search(r"\.(\d{1,9})\.", name))}


def head_tensors(tensors: Collection[str]) -> dict[str, Names]:
    """Return the tensors that belong to a head and not to the base, each with its kind of names."""
    found: dict[str, Names] = {}
    for names in dict.fromkeys(family.names for family in FAMILIES):
        own = [n for n in tensors if names.hint in n and re.search(names.marker, unwrapped(n))]
        # Where the head is one more layer, nothing but its number sets that layer's block apart.
        for layer in layer_numbers(own) if names.follows_base_layers else ():
            block = unwrapped(names.block.format(layer=layer))
            own += [n for n in tensors if f".{layer}." in n and unwrapped(n).startswith(block)]
        found = dict.fromkeys(own, names) | found
    return found


def family_with(tensors: dict[str, Names], model_type: str) -> Family | None:
    """Return the family of these `head_tensors`, if it is one that we can run."""
    fitting = [
        family
        for family in FAMILIES
        if family.names in tensors.values()
        and (family.is_known_by_names or model_type in ("", *family.model_types))
    ]
    has_experts = any(".experts." in name for name in tensors)
    return min(fitting, key=lambda family: bool(family.block) != has_experts, default=None)


def _unsupported(tensors: Collection[str], model_type: str) -> tuple[str, str, str] | None:
    """Return the name of a head that we can't run, one of its tensors, and the reason."""
    plain = {unwrapped(name): name for name in tensors}
    unknown = f"model type {model_type!r}", ANY_HEAD, "", "its arithmetic is unknown here"
    for family, marker, prefix, reason in (*UNSUPPORTED, unknown):
        examples = filter(re.compile(marker).search, plain) if model_type.startswith(prefix) else ()
        for example in examples:
            return family, plain[example], reason
    return None


def family_name(tensors: Collection[str], model_type: str) -> str | None:
    """Name the family of the head among `tensors`, supported or not."""
    if family := family_with(head_tensors(tensors), model_type):
        return family.name
    return found[0] if (found := _unsupported(tensors, model_type)) else None


def refuse_unsupported(source: str, tensors: Collection[str], model_type: str) -> None:
    """Raise if `tensors` hold a head whose arithmetic we don't have."""
    if family_with(head_tensors(tensors), model_type):
        return
    if found := _unsupported(tensors, model_type):
        family, example, reason = found
        raise CheckpointError(
            f"{source}: tensor {example!r} belongs to a head in the style of {family}, which "
            f"fused-mtp can't run: {reason}. Use your engine's own support for it, or train a "
            "head with `mtp train`"
        )
