"""Letting a custom operation take quantised weights, which torch would convert to floats first."""

import json
from collections.abc import Callable
from dataclasses import astuple
from typing import Any

import torch
from torch import Tensor
from torch._library.custom_ops import CustomOpDef

from mtp_kernels.compact import stored
from mtp_kernels.formats import Format
from mtp_kernels.quantized import QuantizedTensor
from mtp_kernels.triton_ops.runtime import launching_on


def accept_quantized(operation: CustomOpDef, launch: Callable[..., Any]) -> None:
    """Send calls that have a `QuantizedTensor` to `launch`.

    They go through a twin of the operation, which `torch.compile` can hold: it takes the weights'
    contents in their places, and first a description of them.
    """
    schema = operation._opoverload._schema

    def run(description: str, *arguments: Any) -> Any:
        restored = _restore(description, arguments)
        with launching_on(restored[0]):
            return launch(*restored)

    twin = torch.library.custom_op(
        f"{schema.name}_quantized",
        run,
        mutates_args=[argument.name for argument in schema.arguments if argument.is_write],
        schema="(str description, " + str(schema).partition("(")[2],
    )

    @twin.register_fake
    def _fake(description: str, *arguments: Any) -> Any:
        def stand_in(a: Any) -> Any:
            is_quantized = isinstance(a, QuantizedTensor)
            return a.contents.new_empty(a.shape, dtype=a.dtype) if is_quantized else a

        return operation(*map(stand_in, _restore(description, arguments)))

    def redirect(_class: type, _func: Any, _types: Any, arguments: Any, _kwargs: Any) -> Any:
        plain = (stored(a) if isinstance(a, Tensor) else a for a in arguments)
        return twin(_describe(arguments), *plain)

    operation.register_torch_dispatch(QuantizedTensor, redirect)


def _describe(arguments: tuple[Any, ...]) -> str:
    weights = [
        (place, len(a), a.dtype, *astuple(a.format))
        for place, a in enumerate(arguments)
        if isinstance(a, QuantizedTensor)
    ]
    return json.dumps(weights, default=lambda dtype: str(dtype).removeprefix("torch."))


def _restore(description: str, arguments: tuple[Any, ...]) -> list[Any]:
    restored = list(arguments)
    for place, outputs, *settings in json.loads(description):
        dtype, *fields = (getattr(torch, s) if isinstance(s, str) else s for s in settings)
        restored[place] = QuantizedTensor(arguments[place], Format(*fields), outputs, dtype)
    return restored
