"""`mtp.enable`: one model's own `generate` drafts, whoever calls it."""

import os
import warnings
from typing import Any, Literal

from torch._dynamo import OptimizedModule
from transformers import PreTrainedModel

from mtp.checkpoint.gguf.finding import DroppedHeadError
from mtp.checkpoint.layout import NoHeadError
from mtp.draft.head import AnyHead, check_head
from mtp.draft.loading import load_head
from mtp.draft.model import DraftModel, output_shape
from mtp.draft.tree import Drafting
from mtp.engine.prefix_cache import DEFAULT_BYTES, PrefixCache
from mtp.engine.stats import Stats
from mtp.generation.api import Count, checked_drafting
from mtp.generation.call import Call, ending_on_failure, settings
from mtp.generation.obstacles import other_method

# `generate`'s parameters in order, as far as we read any.
_POSITIONAL = (
    *("inputs", "generation_config", "logits_processor", "stopping_criteria"),
    *("prefix_allowed_tokens_fn", "synced_gpus", "assistant_model", "streamer"),
)


class Handle:
    """Is the base's `generate` until it is disabled."""

    def __init__(
        self, base: Any, drafting: Drafting, source: str | None, prefix_cache: PrefixCache | None
    ) -> None:
        """`source` is where the head came from, if it was we who loaded it."""
        self._base, self._drafting, self._source = base, drafting, source
        self._prefix_cache = prefix_cache
        self._layout, self._is_enabled = _layout(base), True
        self._earlier = vars(base).get("generate")  # the instance's own, if it had one
        self.stats: Stats | None = None  # of the call that ended last, unless that passed through
        self.__name__, self.__doc__ = "generate", type(base).generate.__doc__
        base.generate = self

    @property
    def __wrapped__(self) -> Any:
        """The class's `generate`, whose signature callers inspect. Stored, it wouldn't pickle."""
        return type(self._base).generate.__get__(self._base)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        base, named = self._base, dict(zip(_POSITIONAL, args, strict=False)) | kwargs
        generate = self._earlier or self.__wrapped__
        # Our own other calls have a `custom_generate` too.
        if not self._is_enabled or kwargs.get("custom_generate") is not None:
            return generate(*args, **kwargs)
        with ending_on_failure(named.get("streamer")):
            config = settings(base, named)
            if other_method(config, named):
                self.stats = None
                return generate(*args, **kwargs)
            self._follow_base()
            arguments = named | {"stop_strings": config.stop_strings}
            call = Call(self._drafting, arguments, prefix_cache=self._prefix_cache)
            result = call.run(generate, config, *args, **kwargs)
        self.stats = call.stats
        return result

    def _follow_base(self) -> None:
        """A pipeline or a trainer may move, cast or resize the base after it was enabled."""
        head, layout = self._drafting.head, _layout(self._base)
        if head is None or layout == self._layout:
            return
        try:
            if self._source is not None:
                head = _load(self._base, self._source)
            elif isinstance(head, DraftModel) and head.reload:
                head = head.reload(self._base)
            else:
                check_head(head, self._base)
        except ValueError as error:
            warnings.warn(
                f"The head no longer fits the model, so only lookup drafts: {error}. Call "
                "mtp.enable with a head that does.",
                stacklevel=3,
            )
            head = None
        self._drafting, self._layout = self._drafting._replace(head=head), layout

    def disable(self) -> None:
        """Give the base its earlier `generate` back. Inside another wrapper, only pass calls on."""
        self._is_enabled, self._prefix_cache = False, None
        if vars(self._base).get("generate") is self:
            del self._base.generate
            if self._earlier is not None:
                self._base.generate = self._earlier


def enable(
    base: PreTrainedModel,
    head: AnyHead | PreTrainedModel | Literal["auto"] | str | os.PathLike[str] | None = "auto",
    *,
    num_draft_tokens: Count = "auto",
    lookup: bool = True,
    tree_size: Count = "auto",
    prefix_cache: bool | int = False,
) -> Handle:
    """Make `base.generate` draft. Other models, of its class too, stay as they are.

    `head` may be what `load_head` takes as its source; "auto" is the base's own, if it has one.
    With `prefix_cache`, a prompt that starts like an earlier text is read only from where it
    differs. A number is that cache's limit in bytes, in place of 2 GiB.
    The other arguments are those of `mtp.generate`. Enabling a base again replaces its settings.
    """
    model: Any = base._orig_mod if isinstance(base, OptimizedModule) else base
    if not hasattr(type(model), "generate"):
        raise TypeError(
            f"mtp.enable takes a transformers model with `generate`, got {type(base).__name__}; "
            "for a pipeline, pass its `model`"
        )
    if not isinstance(prefix_cache, int) or prefix_cache < 0:
        raise ValueError(
            f"prefix_cache must be True, False or a number of bytes, got {prefix_cache!r}"
        )
    limit = DEFAULT_BYTES if prefix_cache is True else prefix_cache
    source = None
    if isinstance(head, str | os.PathLike):
        source = os.fspath(head)
        head = _load(model, source)
    elif isinstance(head, PreTrainedModel):
        head = load_head(model, head)
    drafting = checked_drafting(head, num_draft_tokens, lookup, tree_size)
    if isinstance(earlier := vars(model).get("generate"), Handle):
        earlier.disable()
    elif is_bundle_hook(earlier):  # It would enable the model again after `disable`.
        del model.generate
    source = None if head is None else source
    return Handle(model, drafting, source, PrefixCache(limit) if limit else None)


def is_bundle_hook(generate: object) -> bool:
    """Say whether this is a bundle's `generate`, as transformers binds it to a model."""
    return hasattr(getattr(generate, "func", None), "enables_mtp")


def _load(base: PreTrainedModel, source: str) -> AnyHead | None:
    if source != "auto":
        return load_head(base, source)
    try:
        return load_head(base)
    except DroppedHeadError as error:
        warnings.warn(
            f"{error}. Only lookup drafts. To silence this, pass head=None.", stacklevel=3
        )
        return None
    except NoHeadError:
        warnings.warn(
            f"{base.name_or_path or 'The model'} has no MTP head, so only lookup drafts. For more "
            "speed, give as `head` a smaller model of its family or a published drafter, or make "
            "a head with `mtp train`. To silence this, pass head=None.",
            stacklevel=3,
        )
        return None


def _layout(base: PreTrainedModel) -> object:
    return base.device, base.dtype, output_shape(base)
