"""What a base's own `forward` can verify without changing the text."""

from collections.abc import Hashable
from dataclasses import replace

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import LinearAttentionLayer
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from mtp.errors import first_line
from mtp.target.checks import Trial
from mtp.target.general import Abilities, GeneralTarget
from mtp.target.interface import UndraftableError
from mtp.target.layers import strange_part
from mtp.target.prompts import Compilation, PromptBatch
from mtp.target.runner import attention_windows, input_device, takes_positions
from mtp.target.stock import LIBRARIES, foreign_hooks, home_of
from mtp.target.view import eager_view
from mtp_kernels.compact import stored

# Their layers treat all rows alike, unless a hook says otherwise.
_ROW_BLIND = (*LIBRARIES, "accelerate.", "bitsandbytes.", "mtp.model.", "peft.")
_REMEMBERED = 16


def why_no_drafts(base: PreTrainedModel) -> str | None:
    """Say what rules drafts out, as far as the class and the config tell."""
    if base.config.is_encoder_decoder:
        return "the model is an encoder-decoder"
    if not isinstance(base.get_output_embeddings(), nn.Module):
        return "the model has no output layer"
    try:
        cache = DynamicCache(config=base.config)
    except (AttributeError, KeyError):
        return "the model has a cache of its own kind"
    if part := strange_part(cache):
        return f"the model's {part} can't be rolled back"
    has_states = any(isinstance(layer, LinearAttentionLayer) for layer in cache.layers)
    if getattr(base, "_is_stateful", False) and not has_states:
        return "the model keeps a state outside its cache"
    return None


class Verdicts:
    """Tries the general target on a base, and again whenever that is wrapped in another way."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Abilities | str] = {}

    def abilities(self, base: PreTrainedModel, prompt: PromptBatch) -> Abilities:
        """Raise `UndraftableError` if the base can't even verify a chain for this batch."""
        if reason := why_no_drafts(base):
            raise UndraftableError(reason)
        config, batch = base.config.get_text_config(), len(prompt.mask)
        kinds = set(getattr(config, "layer_types", None) or ())
        if batch > 1 and "chunked_attention" in kinds:
            raise UndraftableError("chunked attention counts the slots that a batch's rows share")
        if (
            attention := config._attn_implementation or "eager"
        ) not in ALL_MASK_ATTENTION_FUNCTIONS:
            raise UndraftableError(f"transformers makes no mask for the attention {attention!r}")
        is_unplaced = batch > 1 and prompt.positions is None and attention_windows(base)
        if is_unplaced and base.dtype.itemsize < 4:  # Rounding would hide a fault from the trial.
            raise UndraftableError("the model is in half precision and takes no `position_ids`")
        if any(map(_drops_out, base.modules())):
            raise UndraftableError("the model is in training mode, with dropout; call model.eval()")
        wrapping, is_row_blind = _wrapping(base)
        best = Abilities(
            trees=kinds <= {"full_attention", "sliding_attention"} and _may_take_masks(base),
            moves_rows=is_row_blind,
            compiles=prompt.compilation is not None,
        )
        batch = min(batch, 2) if is_row_blind else batch
        autocast = torch.is_autocast_enabled(base.device.type) if base.device.type != "meta" else 0
        key = best, batch, wrapping, attention, base.dtype, autocast
        verdict = self._known.get(key)
        if verdict is None:
            generators = [torch.default_generator, *torch.cuda.default_generators]
            states = [generator.get_state() for generator in generators]
            verdict = _try(base, batch, best, prompt.planes)
            if isinstance(verdict, str):  # A hook may have drawn noise, which a seed must not see.
                for generator, state in zip(generators, states, strict=True):
                    generator.set_state(state)
        self._known = dict([*self._known.items(), (key, verdict)][-_REMEMBERED:])
        if isinstance(verdict, str):
            raise UndraftableError(verdict)
        return verdict


def fingerprint(base: PreTrainedModel) -> Hashable | None:
    """Describe what the base computes, as far as that shows. With a foreign hook, nothing does."""
    wrapping, is_row_blind = _wrapping(base)
    weights = [stored(tensor) for tensor in (*base.parameters(), *base.buffers())]
    # While a weak reference lasts, no other storage can be taken for its own.
    versions = tuple(
        (StorageWeakRef(w.untyped_storage()), w.data_ptr(), w.is_inference() or w._version)
        for w in weights
    )
    adapters = tuple(
        repr((own["_active_adapter"], own.get("_disable_adapters"), own.get("scaling")))
        for own in map(vars, base.modules())
        if "_active_adapter" in own
    )
    autocast = torch.is_autocast_enabled(input_device(base).type)
    return (wrapping, versions, adapters, autocast) if is_row_blind else None


def _try(
    base: PreTrainedModel, batch: int, best: Abilities, planes: torch.Tensor | None
) -> Abilities | str:
    trial, view = Trial.stepwise(base, batch, planes), eager_view(base)
    ladder = [best, best._replace(compiles=False)] if best.trees else []
    for abilities in dict.fromkeys([*ladder, Abilities()]):

        def start(prompt: PromptBatch, abilities: Abilities = abilities) -> GeneralTarget:
            # The fixed shapes are tried without the compiler, which would take minutes.
            prompt = replace(prompt, compilation=Compilation(view, Trial.LONGEST))
            return GeneralTarget(base, prompt, Trial.LONGEST, abilities)

        try:
            failure = trial.disagreement(start, abilities.trees)
        except UndraftableError as error:
            return first_line(error)
        if failure is None:
            return abilities
    rows = "in a batch, " if batch > 1 else ""
    return f"{rows}checking the model on several tokens at once shows that {failure}"


def _drops_out(module: nn.Module) -> bool:
    """Dropout draws from the generator that sampling uses, and a trial would move that on."""
    rates = (v for k, v in vars(module).items() if k == "p" or "drop" in k or "jitter" in k)
    return module.training and any(isinstance(rate, float) and rate > 0 for rate in rates)


def _may_take_masks(base: PreTrainedModel) -> bool:
    """Say whether a mask and positions should be all that places a token in this base."""
    layers = DynamicCache(config=base.config).layers
    return (
        getattr(base, "_supports_attention_backend", False)
        and base.config.get_text_config()._attn_implementation in ("sdpa", "eager")
        and takes_positions(base)
        and not any(isinstance(layer, LinearAttentionLayer) for layer in layers)
    )


def _wrapping(base: PreTrainedModel) -> tuple[Hashable, bool]:
    """Describe the code that a pass runs, and say whether that can tell one row from another."""
    prepare = base.prepare_inputs_for_generation
    parts: list[Hashable] = [id(getattr(prepare, "__func__", prepare))]
    is_row_blind = True
    for module in base.modules():
        hooks, forward = foreign_hooks(module), vars(module).get("forward")
        # PEFT registers the same hooks anew for each call.
        parts += [n for n, hook in hooks.items() if not home_of(hook).startswith("peft.")]
        parts += [type(module), module.training, len(hooks), id(forward)]
        home = home_of(forward or type(module).forward)
        is_row_blind &= not hooks and home.startswith(_ROW_BLIND)
    shared = (
        *nn.modules.module._global_forward_hooks,
        *nn.modules.module._global_forward_pre_hooks,
    )
    return (*parts, *shared), is_row_blind and not shared
