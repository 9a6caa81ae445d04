"""What tells one family of heads from another."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mtp.head.names import Names


@dataclass(frozen=True)
class TransformersBlock:
    """A block with experts, whose weights transformers' decoder layer holds and trains."""

    layer: str  # its class, as "package.Class" under `transformers.models`
    keys: tuple[str, ...]  # what it reads from the model's config, beyond a `HeadConfig`'s fields
    settings: Mapping[str, Any]  # what makes layer 0 the kind of layer that the head has


@dataclass(frozen=True)
class Family:
    name: str
    names: Names
    model_types: tuple[str, ...]  # The first one's config class gives the family's defaults.
    settings: Mapping[str, Any] = field(default_factory=dict)  # of `HeadConfig`
    block: TransformersBlock | None = None
    # No other family has these names, so they identify it in a model of any type.
    is_known_by_names: bool = False
    layer_count_key: str = "num_nextn_predict_layers"  # where engines look, in the model's config
