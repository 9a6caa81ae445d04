"""Where each of a head's parameters is stored, worked out from names and headers alone."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from mtp.checkpoint import schemes
from mtp.checkpoint.files import Checkpoint
from mtp.checkpoint.formats import FLOAT_TYPES, TensorInfo
from mtp.checkpoint.schemes import NamingScheme, scheme_of, unwrapped
from mtp.checkpoint.settings import (
    blaming,
    declared_layers,
    folder_config,
    native_fields,
    text_settings,
)
from mtp.errors import CheckpointError
from mtp.head.config import HeadConfig
from mtp.head.folder import CONFIG_FILE, DRAFT_VOCAB_TENSOR, stored_views
from mtp.head.module import Head

_WHOLE_HEAD = "use a checkpoint exported with its whole head, or train one with `mtp train`"


class NoHeadError(CheckpointError):
    """The checkpoint is sound, and holds no head."""


class _MissingTensorError(CheckpointError):
    pass


@dataclass(frozen=True)
class Piece:
    """Rows of a parameter, and the rows of a stored tensor that fill them."""

    rows: slice
    name: str
    stored_rows: slice
    transposed: bool = False


@dataclass
class Layout:
    checkpoint: Checkpoint
    scheme: NamingScheme
    config: HeadConfig
    files: Mapping[str, str]  # of every tensor, the base's included
    pieces: dict[str, list[Piece]] = field(default_factory=dict)  # by `Head.state_dict` key
    draft_vocab: str | None = None
    zero_biases: list[str] = field(default_factory=list)  # if they are zero; else a fault
    recomputed: list[str] = field(default_factory=list)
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


def find_layout(
    checkpoint: Checkpoint, base_fields: Mapping[str, Any] | None = None, base_type: str = ""
) -> Layout:
    """Check the names, shapes and types of a checkpoint's head.

    `base_fields` and `base_type` describe a loaded base. They take the place of a model's
    `config.json`, and the base's final norm may then be absent, with no entry in `pieces`.
    """
    config = folder_config(checkpoint)
    layout = _search(checkpoint, config, base_fields)
    model_type = text_settings(checkpoint.config).get("model_type") or base_type
    # A head folder has ERNIE's names whatever its arithmetic, which only its config tells.
    if config is None and model_type and model_type not in layout.scheme.model_types:
        layout.notes.append(
            f"{checkpoint.source}: the head is read as {layout.scheme.family}'s, going by its "
            f"names, but the model has type {model_type!r}. If the weights are from a head "
            f"folder, give that folder: without its {CONFIG_FILE} the drafts may be wrong."
        )
    return layout


def _search(
    checkpoint: Checkpoint, config: HeadConfig | None, base_fields: Mapping[str, Any] | None
) -> Layout:
    """Look among the listed tensors, and failing that in every file."""
    listed = checkpoint.listed
    try:
        return _layout(checkpoint, listed, config, base_fields)
    except CheckpointError as error:
        _refuse_unsupported(checkpoint, listed)
        if not isinstance(error, NoHeadError | _MissingTensorError):
            raise
        unlisted = checkpoint.unlisted()
        _refuse_unsupported(checkpoint, [name for name, _ in unlisted])
        side_files = sorted({file for name, file in unlisted if scheme_of(name)})
        if not side_files:
            raise
    files = dict(listed)
    for name, file in unlisted:
        if (file in side_files or not listed) and files.setdefault(name, file) != file:
            raise CheckpointError(
                f"{checkpoint.source}: tensor {name!r} is in both {files[name]} and {file}; "
                "remove the file that is out of date"
            )
    layout = _layout(checkpoint, files, config, base_fields)
    layout.notes.append(
        f"{checkpoint.source}: the index is incomplete. The head was found in "
        f"{', '.join(side_files)}, where other engines may miss it."
    )
    return layout


def _refuse_unsupported(checkpoint: Checkpoint, names: Iterable[str]) -> None:
    model_type = str(checkpoint.config.get("model_type"))
    schemes.refuse_unsupported(checkpoint.source, list(names), model_type)


def _layout(
    checkpoint: Checkpoint,
    files: Mapping[str, str],
    config: HeadConfig | None,
    base_fields: Mapping[str, Any] | None,
) -> Layout:
    scheme = _only_scheme(checkpoint, files)
    final_norm = unwrapped(scheme.names["final_gain"][0])
    own = [name for name in files if scheme_of(name) or schemes.is_named(name, final_norm)]
    numbers = {int(found[1]) for name in own if (found := re.search(r"\.(\d{1,9})\.", name))}
    first = min(numbers, default=0) if scheme.follows_base_layers else 0
    base_has_norm = config is None and base_fields is not None and not scheme.owns(final_norm)
    if config is None:
        config = _native_config(checkpoint, scheme, base_fields, len(numbers))
    layout = Layout(checkpoint, scheme, config, files)
    left = _by_plain_name(layout, own)
    _refuse_quantised(layout, own)
    biases = _spellings(scheme, "qkv_bias", first)
    if any(all(name in left for name in spelling) for spelling in biases):
        layout.config = replace(config, qkv_bias=True)

    for key, parameter in empty_head(layout.config).state_dict().items():
        if key == "final_gain" and base_has_norm and final_norm not in left:
            continue
        layout.pieces[key] = _take_pieces(layout, left, key, parameter, first)
    layout.draft_vocab = left.pop(unwrapped(DRAFT_VOCAB_TENSOR), None)
    _sort_the_rest(layout, left.values())
    return layout


def _only_scheme(checkpoint: Checkpoint, names: Iterable[str]) -> NamingScheme:
    found = {scheme.family: (scheme, name) for name in names if (scheme := scheme_of(name))}
    if not found:
        raise no_head(checkpoint.source, bool(declared_layers(checkpoint.config)))
    if len(found) > 1:
        examples = " and ".join(f"{name!r} ({family})" for family, (_, name) in found.items())
        raise CheckpointError(
            f"{checkpoint.source} holds a head under two sets of names, as in {examples}; "
            "remove the duplicate"
        )
    return next(iter(found.values()))[0]


def no_head(source: str, is_promised: bool, model: str | None = None) -> NoHeadError:
    model = model or source
    train = f"train one with `mtp train {model} --out DIR`"
    if not is_promised:
        return NoHeadError(f"{source} has no MTP head; {train}")
    return NoHeadError(
        f"{source} has no MTP tensors, though the config declares a head. Saving a model with "
        "transformers drops them: load the head from the original checkpoint with "
        "mtp.load_head(base, ORIGINAL) or --head ORIGINAL, put it back with "
        f"`mtp graft ORIGINAL {model} --out DIR`, or {train}"
    )


def _native_config(
    checkpoint: Checkpoint, scheme: NamingScheme, base_fields: Mapping[str, Any] | None, found: int
) -> HeadConfig:
    activation = text_settings(checkpoint.config).get("hidden_act", "silu")
    if activation not in ("silu", "swish"):
        raise CheckpointError(
            f"{checkpoint.source}: {CONFIG_FILE} has hidden_act {activation!r}, and a head's "
            "block only has silu; train a head with `mtp train`"
        )
    fields = base_fields or native_fields(checkpoint, scheme) | {"base_model": checkpoint.address}
    layers = declared_layers(checkpoint.config) or found or 1
    with blaming(f"{checkpoint.source}: {CONFIG_FILE}"):
        return HeadConfig(**fields, **scheme.settings, num_nextn_predict_layers=layers)


def _by_plain_name(layout: Layout, names: Iterable[str]) -> dict[str, str]:
    plain: dict[str, str] = {}
    for name in names:
        if (other := plain.setdefault(unwrapped(name), name)) != name:
            raise layout.fault(name, f"is a duplicate of {other!r}; remove one of them")
    return plain


def _refuse_quantised(layout: Layout, names: Iterable[str]) -> None:
    for kind, pattern in schemes.QUANTISED.items():
        for name in filter(pattern.search, names):
            raise _quantised(layout, name, kind)


def _quantised(layout: Layout, name: str, kind: str) -> CheckpointError:
    return layout.fault(
        name,
        f"shows that the head is quantised ({kind}); load the head from the unquantised "
        "checkpoint with mtp.load_head(base, ORIGINAL) or --head ORIGINAL",
    )


def _spellings(scheme: NamingScheme, parameter: str, layer: int) -> list[list[str]]:
    """Return the plain names of a parameter's parts, and then of their stack if it has parts."""
    parts = [unwrapped(name.format(layer=layer)) for name in scheme.names[parameter]]
    if len(parts) == 1:
        return [parts]
    block, module, kind = parts[0].rsplit(".", 2)
    return [parts, [f"{block}.{schemes.STACKED_MODULES[module]}.{kind}"]]


def _take_pieces(
    layout: Layout, left: dict[str, str], key: str, parameter: torch.Tensor, first: int
) -> list[Piece]:
    """Remove a parameter's tensors from `left`, and return how they make it up."""
    *path, kind = key.split(".")
    parts, *stack = _spellings(layout.scheme, kind, first + (int(path[1]) if path else 0))
    stacked = left.pop(stack[0][0], None) if stack else None
    if stacked:
        _check_tensor(layout, stacked, parameter.shape)
    views = stored_views(layout.config, {key: parameter}).values()
    pieces, start = [], 0
    for part, view in zip(parts, views, strict=True):
        rows = slice(start, start := start + len(view))
        name = left.pop(part, None)
        if stacked and name:
            raise layout.fault(name, f"is a duplicate of a part of {stacked!r}; remove one of them")
        if stacked:
            pieces.append(Piece(rows, stacked, rows))
            continue
        if name is None:
            raise _MissingTensorError(
                f"{layout.checkpoint.source}: tensor {'model.' + part!r} is missing from the "
                f"{layout.scheme.family} head; {_WHOLE_HEAD}"
            )
        transposed = kind == "projection" and layout.describe(name).shape == view.shape[::-1]
        _check_tensor(layout, name, view.shape[::-1] if transposed else view.shape)
        if transposed:
            layout.notes.append(
                f"{layout.checkpoint.source}: tensor {name!r} is stored as "
                f"{list(view.shape[::-1])}, and was transposed."
            )
        pieces.append(Piece(rows, name, slice(None), transposed))
    return pieces


def _check_tensor(layout: Layout, name: str, shape: tuple[int, ...]) -> None:
    stored = layout.describe(name)
    if stored.dtype not in FLOAT_TYPES:
        is_fp8 = stored.dtype.startswith(("F8", "torch.float8"))
        raise _quantised(layout, name, f"FP8, {stored.dtype}" if is_fp8 else stored.dtype)
    if stored.shape != shape:
        raise layout.fault(
            name,
            f"has shape {list(stored.shape)}, but the config needs {list(shape)}; "
            "check that the head belongs to this base",
        )


def _sort_the_rest(layout: Layout, names: Iterable[str]) -> None:
    used = {unwrapped(piece.name) for pieces in layout.pieces.values() for piece in pieces}
    for name in names:
        module, _, kind = unwrapped(name).rpartition(".")
        if schemes.RECOMPUTED.search(name):
            layout.recomputed.append(name)
        elif kind == "bias" and f"{module}.weight" in used:
            layout.describe(name)
            layout.zero_biases.append(name)
        else:
            raise layout.fault(
                name,
                f"has no place in the {layout.scheme.family} head of "
                f"{layout.config.num_nextn_predict_layers} layer(s), and the drafts would be "
                f"wrong without it; {_WHOLE_HEAD}",
            )
