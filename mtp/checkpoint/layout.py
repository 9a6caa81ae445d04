"""Where each of a head's parameters is stored, worked out from names and headers alone."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from mtp.checkpoint import quantisation, schemes
from mtp.checkpoint.files import Checkpoint
from mtp.checkpoint.formats import FLOAT_TYPES, TensorInfo
from mtp.checkpoint.schemes import head_tensors, unwrapped
from mtp.checkpoint.settings import (
    blaming,
    declared_layers,
    folder_config,
    model_type_of,
    native_fields,
    text_settings,
)
from mtp.checkpoint.sizes import with_own_attention, with_own_widths
from mtp.errors import CheckpointError
from mtp.head.config import HeadConfig
from mtp.head.families import FAMILIES
from mtp.head.families.family import Family
from mtp.head.folder import BASE_GAIN, CONFIG_FILE, DRAFT_VOCAB_TENSOR
from mtp.head.module import Head
from mtp.head.names import BASE_NORM, Index, Names

_WHOLE_HEAD = "use a checkpoint exported with its whole head, or train one with `mtp train`"
# Computed from the config, and saved by older versions of transformers.
_RECOMPUTED = re.compile(r"\brotary_emb\.(?:inv_freq|original_inv_freq|cos_cached|sin_cached)$")
_OF_ANY_BASE = ("vocab_size", "embedding_scale", "base_model", "base_fingerprint")


class NoHeadError(CheckpointError):
    """The checkpoint is sound, and holds no head."""


class LostHeadError(NoHeadError):
    """Its config declares one."""


class _MissingTensorError(CheckpointError):
    pass


class LoadedBase(NamedTuple):
    config: Mapping[str, Any]
    fields: Mapping[str, Any]  # of a head whose block is shaped like its own


@dataclass(frozen=True)
class Piece:
    """A stored tensor, and the part of a parameter that it fills."""

    name: str
    index: Index
    transposed: bool = False
    scales: tuple[str, tuple[int, int]] | None = None  # for FP8: their name, and what each covers


@dataclass
class Layout:
    checkpoint: Checkpoint
    family: Family
    config: HeadConfig
    files: Mapping[str, str]  # of every tensor, the base's included
    pieces: dict[str, list[Piece]] = field(default_factory=dict)  # by `Head.state_dict` key
    draft_vocab: str | None = None
    zero_biases: list[str] = field(default_factory=list)  # if they are zero; else a fault
    ignored: dict[str, str] = field(default_factory=dict)  # and why
    notes: list[str] = field(default_factory=list)  # oddities that were put right

    def describe(self, name: str) -> TensorInfo:
        return self.checkpoint.describe(name, self.files[name])

    def read(self, name: str) -> torch.Tensor:
        return self.checkpoint.read(name, self.files[name])

    def fault(self, name: str, problem: str) -> CheckpointError:
        where = f"{self.checkpoint.source}: tensor {name!r} in {self.files[name]}"
        return CheckpointError(f"{where} {problem}")


def empty_head(config: HeadConfig) -> Head:
    """Return a head on the meta device: it takes no memory and draws no random numbers."""
    matrix = torch.empty(config.vocab_size, config.hidden_size, device="meta")
    return Head(config, matrix, matrix)


def find_layout(checkpoint: Checkpoint, base: LoadedBase | None = None) -> Layout:
    """Check the names, shapes and types of a checkpoint's head.

    A loaded `base` takes the place of a model's `config.json`. Its final norm may then be absent,
    with no entry in `pieces`.
    """
    config = folder_config(checkpoint)
    model_type = model_type_of(checkpoint.config) or model_type_of(base.config if base else {})
    layout = _search(checkpoint, config, base, model_type)
    # A head folder has ERNIE's names whatever its arithmetic, which only its config tells.
    if config is None and model_type and model_type not in layout.family.model_types:
        layout.notes.append(
            f"{checkpoint.source}: the head is read as {layout.family.name}'s, going by its "
            f"names, but the model has type {model_type!r}. If the weights are from a head "
            f"folder, give that folder: without its {CONFIG_FILE} the drafts may be wrong."
        )
    return layout


def _search(
    checkpoint: Checkpoint, config: HeadConfig | None, base: LoadedBase | None, model_type: str
) -> Layout:
    """Look among the listed tensors, and failing that in every file."""
    listed = checkpoint.listed
    try:
        return _layout(checkpoint, listed, config, base, model_type)
    except (NoHeadError, _MissingTensorError):
        schemes.refuse_unsupported(checkpoint.source, listed, model_type)
        unlisted = checkpoint.unlisted()
        every = [*listed, *(name for name, _ in unlisted)]
        schemes.refuse_unsupported(checkpoint.source, every, model_type)
        own = head_tensors(every)
        side_files = sorted({file for name, file in unlisted if name in own})
        if not side_files:
            raise
    files = dict(listed)
    for name, file in unlisted:
        if (file in side_files or not listed) and files.setdefault(name, file) != file:
            raise CheckpointError(
                f"{checkpoint.source}: tensor {name!r} is in both {files[name]} and {file}; "
                "remove the file that is out of date"
            )
    layout = _layout(checkpoint, files, config, base, model_type)
    layout.notes.append(
        f"{checkpoint.source}: the index is incomplete. The head was found in "
        f"{', '.join(side_files)}, where other engines may miss it."
    )
    return layout


def _layout(
    checkpoint: Checkpoint,
    files: Mapping[str, str],
    config: HeadConfig | None,
    base: LoadedBase | None,
    model_type: str,
) -> Layout:
    found = head_tensors(files)
    family = _only_family(checkpoint, found, model_type)
    names, own, numbers = family.names, list(found), schemes.layer_numbers(found)
    first = min(numbers, default=0) if names.follows_base_layers else 0
    base_norm = unwrapped(BASE_NORM)
    if names.final_gain == BASE_NORM:
        own += [name for name in files if schemes.is_named(name, base_norm)]
    base_has_norm = config is None and base is not None and names.final_gain == BASE_NORM
    is_native = config is None
    if config is None:
        config = _native_config(checkpoint, family, base, len(numbers))
    layout = Layout(checkpoint, family, config, files)
    left = _by_plain_name(layout, own)
    _refuse_quantised(layout, own)
    if is_native:
        _take_own_sizes(layout, left, first)
    if config.block_config is None and _has_biases(layout, left, first):
        layout.config = replace(layout.config, qkv_bias=True)

    with blaming(f"{checkpoint.source}: {CONFIG_FILE}"):
        parameters = empty_head(layout.config).state_dict()
    for key, parameter in parameters.items():
        if key == BASE_GAIN or (key == "final_gain" and base_has_norm and base_norm not in left):
            continue
        layout.pieces[key] = _take_pieces(layout, left, key, parameter, first)
    layout.draft_vocab = left.pop(unwrapped(DRAFT_VOCAB_TENSOR), None)
    _sort_the_rest(layout, left.values(), first)
    return layout


def _only_family(checkpoint: Checkpoint, found: dict[str, Names], model_type: str) -> Family:
    family = schemes.family_with(found, model_type)
    if family is None:
        raise no_head(checkpoint.source, bool(declared_layers(checkpoint.config)))
    if len(kinds := {names: name for name, names in found.items()}) > 1:
        owners = {other.names: other.name for other in reversed(FAMILIES)}
        examples = " and ".join(f"{name!r} ({owners[names]})" for names, name in kinds.items())
        raise CheckpointError(
            f"{checkpoint.source} holds a head under two sets of names, as in {examples}; "
            "remove the duplicate"
        )
    return family


def no_head(source: str, is_promised: bool, model: str | None = None) -> NoHeadError:
    model = model or source
    train = f"train one with `mtp train {model} --out DIR`"
    if not is_promised:
        return NoHeadError(f"{source} has no MTP head; {train}")
    return LostHeadError(
        f"{source} has no MTP tensors, though the config declares a head. Saving a model with "
        "transformers drops them: load the head from the original checkpoint with "
        "mtp.load_head(model, ORIGINAL) or --head ORIGINAL, put it back with "
        f"`mtp graft ORIGINAL {model} --out DIR`, or {train}"
    )


def _native_config(
    checkpoint: Checkpoint, family: Family, base: LoadedBase | None, found: int
) -> HeadConfig:
    activation = text_settings(checkpoint.config).get("hidden_act", "silu")
    if activation not in ("silu", "swish"):
        raise CheckpointError(
            f"{checkpoint.source}: {CONFIG_FILE} has hidden_act {activation!r}, and a head's "
            "block only has silu; train a head with `mtp train`"
        )
    if base is None:
        fields = native_fields(checkpoint.source, checkpoint.config, family)
        fields["base_model"] = checkpoint.address
    elif family.is_known_by_names:
        fields = dict(base.fields)
    else:  # Only a config of the family's own has all of the block's settings.
        is_kin = model_type_of(base.config) in family.model_types
        fields = native_fields(
            checkpoint.source, base.config if is_kin else checkpoint.config, family
        )
        fields |= {name: base.fields[name] for name in _OF_ANY_BASE}
    layers = declared_layers(checkpoint.config) or found or 1
    with blaming(f"{checkpoint.source}: {CONFIG_FILE}"):
        config = HeadConfig(**fields, **family.settings, num_nextn_predict_layers=layers)
    if layers > 1 and family.names.final_gain != BASE_NORM:
        raise CheckpointError(
            f"{checkpoint.source} has a {family.name} head of {layers} layers, and fused-mtp runs "
            "that family's with one; use your engine's own support for it"
        )
    return config


def _take_own_sizes(layout: Layout, left: Mapping[str, str], first: int) -> None:
    checkpoint, block = layout.checkpoint, layout.family.names.block.format(layer=first)

    def size(tensor: str, axis: int) -> int:
        name = left.get(unwrapped(block + tensor))
        shape = layout.describe(name).shape if name else ()
        return shape[axis] if len(shape) > 1 else 0

    with blaming(checkpoint.source):
        widened = with_own_widths(layout.config, size, text_settings(checkpoint.config))
        own = layout.config = with_own_attention(widened, size)
    if own != widened:  # No tensor tells the size of one head.
        layout.notes.append(
            f"{checkpoint.source}: the head is read as having {own.num_attention_heads} query "
            f"heads and {own.num_key_value_heads} key heads of {own.head_dim}, unlike the model. "
            "Unless the model was pruned, check that the head belongs to it."
        )


def _by_plain_name(layout: Layout, names: Iterable[str]) -> dict[str, str]:
    plain: dict[str, str] = {}
    for name in names:
        if (other := plain.setdefault(unwrapped(name), name)) != name:
            raise layout.fault(name, f"is a duplicate of {other!r}; remove one of them")
    return plain


def _refuse_quantised(layout: Layout, names: Iterable[str]) -> None:
    for kind, pattern in quantisation.UNREADABLE.items():
        for name in filter(pattern.search, names):
            raise _quantised(layout, name, kind)


def _quantised(layout: Layout, name: str, kind: str) -> CheckpointError:
    return layout.fault(
        name,
        f"shows that the head is quantised ({kind}); load the head from the unquantised "
        "checkpoint with mtp.load_head(model, ORIGINAL) or --head ORIGINAL",
    )


def _has_biases(layout: Layout, left: dict[str, str], first: int) -> bool:
    names, key = layout.family.names, "layers.0.qkv_bias"
    parts = names.parts(layout.config, key, (), first)
    is_stacked = unwrapped(names.whole(key, first)) in left
    return is_stacked or all(unwrapped(name) in left for name, _ in parts)


def _take_pieces(
    layout: Layout, left: dict[str, str], key: str, parameter: torch.Tensor, first: int
) -> list[Piece]:
    """Remove a parameter's tensors from `left`, and return how they make it up."""
    names, source = layout.family.names, layout.checkpoint.source
    parts = names.parts(layout.config, key, parameter.shape, first)
    if whole := left.pop(unwrapped(names.whole(key, first)), None):
        for name in filter(None, (left.get(unwrapped(part)) for part, _ in parts)):
            raise layout.fault(name, f"is a duplicate of a part of {whole!r}; remove one of them")
        shape = parameter.shape
        if not (key.endswith(".projection") and layout.describe(whole).shape == shape[::-1]):
            return [_piece(layout, left, whole, (), shape)]
        layout.notes.append(
            f"{source}: tensor {whole!r} is stored as {list(shape[::-1])}, and was transposed."
        )
        return [replace(_piece(layout, left, whole, (), shape[::-1]), transposed=True)]
    pieces = []
    for part, index in parts:
        if (stored := left.pop(unwrapped(part), None)) is None:
            raise _MissingTensorError(
                f"{source}: tensor {part!r} is missing from the {layout.family.name} head; "
                f"{_WHOLE_HEAD}"
            )
        pieces.append(_piece(layout, left, stored, index, parameter[index].shape))
    return pieces


def _piece(
    layout: Layout, left: dict[str, str], name: str, index: Index, shape: tuple[int, ...]
) -> Piece:
    stored = layout.describe(name)
    is_fp8 = stored.dtype in quantisation.FP8_TYPES and len(shape) > 1
    if not is_fp8 and stored.dtype not in FLOAT_TYPES:
        raise _quantised(layout, name, stored.dtype)
    if stored.shape != shape:
        raise layout.fault(
            name,
            f"has shape {list(stored.shape)}, but the config needs {list(shape)}; "
            "check that the head belongs to this model",
        )
    spellings = (unwrapped(name) + suffix for suffix in quantisation.SCALE_SUFFIXES)
    scales = next((left.pop(spelling) for spelling in spellings if spelling in left), None)
    if scales is None:
        if is_fp8:
            raise _MissingTensorError(
                f"{layout.checkpoint.source}: tensor {name!r} is FP8, and its scales "
                f"{name + quantisation.SCALE_SUFFIXES[0]!r} are missing; {_WHOLE_HEAD}"
            )
        return Piece(name, index)
    info = layout.describe(scales)
    # Beside a float weight, nothing tells whether the scales were applied already.
    if not is_fp8 or info.dtype not in quantisation.SCALE_TYPES:
        raise _quantised(layout, scales, f"{info.dtype} scales for {stored.dtype} values")
    if not (block := quantisation.block_shape(shape, info.shape, layout.checkpoint.config)):
        raise layout.fault(
            scales,
            f"has shape {list(info.shape)}, which doesn't divide {list(shape)} into blocks; set "
            f"quantization_config.weight_block_size in {CONFIG_FILE}",
        )
    return Piece(name, index, scales=(scales, block))


def _sort_the_rest(layout: Layout, names: Iterable[str], first: int) -> None:
    used = {unwrapped(piece.name) for pieces in layout.pieces.values() for piece in pieces}
    repeated = tuple(unwrapped(name.format(layer=first)) for name in layout.family.names.repeated)
    for name in names:
        module, _, kind = unwrapped(name).rpartition(".")
        if _RECOMPUTED.search(name):
            layout.ignored[name] = "computed from the config"
        elif unwrapped(name).startswith(repeated):
            layout.ignored[name] = "the model's own is used"
        elif quantisation.ACTIVATION_SCALE.search(name):
            layout.ignored[name] = "activations aren't quantised"
        elif kind == "bias" and f"{module}.weight" in used:
            layout.describe(name)
            layout.zero_biases.append(name)
        else:
            raise layout.fault(
                name,
                f"has no place in the {layout.family.name} head of "
                f"{layout.config.num_nextn_predict_layers} layer(s), and the drafts would be "
                f"wrong without it; {_WHOLE_HEAD}",
            )
