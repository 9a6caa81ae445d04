"""Telling whether a model runs transformers' own code, and nothing else."""

import inspect
import re
import sys
from functools import cache, partial
from types import MethodType
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module
from transformers import GenerationMixin, masking_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from mtp.block.families import FAMILIES, KNOWN_OPTIONS, Family
from mtp.target.causes import ADAPTER, known_cause

_ATTENTION = ("eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3")
LIBRARIES = ("transformers.", "torch.", "kernels.")
_READERS = ("transformers.utils.output_capturing", "mtp.target.runner")
_UNHOOK = "which our kernels would skip; remove it while the model generates"
# What a family's classes call, and where each must come from if not from the family's module.
_HELPERS = {
    **dict.fromkeys(
        ("apply_rotary_pos_emb", "rotate_half", "repeat_kv", "eager_attention_forward")
    ),
    **dict.fromkeys(
        ("causal_conv1d_forward", "causal_conv1d_fn", "causal_conv1d_update", "l2norm")
    ),
    **dict.fromkeys(("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule")),
    "create_causal_mask": masking_utils.__name__,
    "create_sliding_window_causal_mask": masking_utils.__name__,
}


class NotFusableError(Exception):
    """Its message is a clause that says why the fused target doesn't apply."""


def home_of(function: Any) -> str:
    """Name the module that defines a function. Its `__module__` may have been copied."""
    function = function.func if isinstance(function, partial) else function
    return str(getattr(function, "__globals__", {}).get("__name__", ""))


@cache
def _origin(function: Any) -> tuple[str, str]:
    """Name the module and the function that lie under the libraries' own decorators."""
    if isinstance(function, nn.Module):  # The `kernels` package turns functions into modules.
        function = type(function).forward
    if home_of(function).startswith(LIBRARIES):
        inner = getattr(function, "__wrapped__", None)
        if inner := inner or inspect.getclosurevars(function).nonlocals.get("func"):
            return _origin(inner)
    return home_of(function), getattr(getattr(function, "__code__", None), "co_qualname", "")


def _patcher(function: Any) -> str:
    author = home_of(getattr(function, "__func__", function))
    return f"{f' by {author}' if author else ''}; load the model without that change"


def foreign_hooks(module: nn.Module) -> dict[int, Any]:
    hooks = {**module._forward_pre_hooks, **module._forward_hooks}
    # transformers leaves some behind once it has been asked for hidden states, and another thread
    # may be reading the final states. Those only read.
    return {key: hook for key, hook in hooks.items() if home_of(hook) not in _READERS}


@cache
def _options_read(module_name: str) -> frozenset[str]:
    """Any other key in a config, and real ones hold many, can't change what the code computes."""
    source = inspect.getsource(sys.modules[module_name])
    return frozenset(re.findall(r'\bconfig(?:\.|, ")(\w+)', source))


class StockCode:
    """Checks the parts of one base against its family's code, and raises `NotFusableError`."""

    def __init__(self, base: Any) -> None:
        classes = {kind.__module__ for kind in type(base).__mro__}
        homes = {f"transformers.models.{name}.modeling_{name}": f for name, f in FAMILIES.items()}
        self._home = next((home for home in homes if home in classes), "")
        if not self._home:
            raise NotFusableError(
                known_cause(base, base)
                if hasattr(base, "peft_type") or hasattr(base, "_orig_mod")  # It is only a wrapper.
                else f"our kernels don't know the architecture {type(base).__name__}; they run "
                f"{', '.join(family.prefix for family in FAMILIES.values())}"
            )
        self.family: Family = homes[self._home]
        self._base, self.hub_kernels = base, set[object]()
        if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
            raise NotFusableError(f"a hook is registered for every module, {_UNHOOK}")
        for name, home in _HELPERS.items():
            helper = getattr(sys.modules[self._home], name, None)
            if helper is not None and _origin(helper) != (home or self._home, name):
                raise NotFusableError(f"transformers' {name} has been replaced{_patcher(helper)}")
        prepare = getattr(base.prepare_inputs_for_generation, "__func__", None)
        if prepare is None or _origin(prepare)[0] not in (GenerationMixin.__module__, self._home):
            is_adapted = home_of(prepare).startswith("peft.")
            raise NotFusableError(
                ADAPTER if is_adapted else "the model prepares its inputs in its own way"
            )
        self._check_config(base.config.get_text_config())

    def expect(self, module: Any, kind: str | type[nn.Module]) -> Any:
        """Return `module` if it runs as the family's class with that ending does, or that class."""
        if isinstance(kind, str):
            home, name = self._home, self.family.prefix + kind
        else:
            home, name = kind.__module__, kind.__name__
        actual: Any = type(module)
        if _origin(actual.forward) != (home, f"{name}.forward"):
            if actual.__module__ == home and actual.__name__ == name:
                fault = (
                    f"no longer runs {name}'s code, which was replaced{_patcher(actual.forward)}"
                )
            else:
                fault = f"is a {actual.__name__}, where our kernels compute transformers' {name}"
            raise self.refusal(module, fault)
        # On a GPU, transformers gives some layers a kernel from the hub. It is meant to compute the
        # same, and the first-use check tells if it does.
        own = vars(module).get("forward")
        if "_kernel_repo" in vars(module) and isinstance(own, MethodType):
            self.hub_kernels.add(own.__func__)
            own = None
        if own is not None or not _origin(actual.__call__)[0].startswith(LIBRARIES):
            raise self.refusal(
                module, f"has had its forward replaced{_patcher(own or actual.__call__)}"
            )
        for hook in foreign_hooks(module).values():
            author = f" from {home_of(hook)}" if home_of(hook) else ""
            raise self.refusal(module, f"has a hook{author}, {_UNHOOK}")
        return module

    def refusal(self, module: Any, fault: str) -> NotFusableError:
        if cause := known_cause(self._base, module):
            return NotFusableError(cause)
        name = next((n for n, other in self._base.named_modules() if other is module), "a module")
        return NotFusableError(f"{name or 'the model'} {fault}")

    def _check_config(self, config: Any) -> None:
        try:
            read = _options_read(self._home) | _options_read(masking_utils.__name__)
        except OSError as error:
            raise NotFusableError("transformers' source isn't installed") from error
        for name in read.difference(KNOWN_OPTIONS, self.family.options.split()):
            if getattr(config, name, None) is not None:
                raise NotFusableError(
                    f"our kernels don't know the config's option {name}; upgrade fused-mtp"
                )
        if not getattr(config, "is_causal", True):
            raise NotFusableError("the model's attention isn't causal")
        name = config._attn_implementation or "eager"
        function = ALL_ATTENTION_FUNCTIONS.get(name)
        is_own = function is None or _origin(function)[0].startswith("transformers.integrations.")
        if name not in _ATTENTION or not is_own:
            raise NotFusableError(
                f"the attention function {name!r} isn't transformers' own; load the model with "
                "attn_implementation='sdpa'"
            )
