"""The sizes that the benchmarks cover."""

from dataclasses import dataclass

import torch

from kernel_checks.examples import Example, Shape, make_example
from mtp_kernels.compact import stored
from mtp_kernels.formats import Format
from mtp_kernels.quantize import dequantize_rows
from mtp_kernels.quantized import QuantizedTensor


@dataclass(frozen=True)
class Case:
    """One new token for each of `rows` texts."""

    name: str
    shape: Shape
    rows: int
    dtype: torch.dtype
    device: str
    weights: torch.dtype | Format  # ours; the activations and the peers' weights are in `dtype`

    def __str__(self):
        return f"{self.name}-{self.rows}"

    @property
    def context(self):
        """The cached entries of each text: fewer for many rows, so that the cache fits."""
        return max(16, min(512, 32768 // self.rows))

    @property
    def peak_bytes(self):
        """A bound: the largest matrices and the logits, with the copies that checking takes."""
        shape = self.shape
        outputs = shape.vocabulary + 3 * shape.intermediate + 4 * shape.hidden
        return outputs * (12 * shape.hidden + 40 * self.rows)

    @property
    def float_weights(self):
        """The type of our gains, and of matrices that aren't quantised."""
        return self.dtype if self.format or self.weights == torch.int8 else self.weights

    @property
    def format(self):
        return self.weights if isinstance(self.weights, Format) else None

    def takes(self, stage):
        """Say whether the stage's rows are whole blocks, as a quantised matrix needs."""
        if self.format is None or stage == "attention":
            return True
        weight = make_example(stage, self.shape, device="meta").arguments["weight"]
        return weight.shape[1] % self.format.block == 0

    def example(self, stage):
        example = make_example(
            stage,
            self.shape,
            self.rows,
            dtype=self.dtype,
            device=self.device,
            int8=self.weights == torch.int8,
            format=self.format,
            capacity=self.context,
        )
        return example.with_parameters_in(self.float_weights)

    def widened(self, example):
        """Return the same call for a peer: torch's products take only one dtype."""
        given = example.arguments
        if isinstance(given.get("weight"), QuantizedTensor):
            stacked = torch.cat([weight.dequantize() for weight in example.streamed()])
            kept = {name: value for name, value in given.items() if not name.endswith("_weight")}
            return Example(example.stage, kept | {"weight": stacked})
        if given.get("weight_scale") is not None:
            weight = dequantize_rows(given["weight"], given["weight_scale"], self.dtype)
            return example.with_arguments(weight=weight, weight_scale=None)
        return example.with_parameters_in(self.dtype)


def shape_for(hidden):
    """Return a Llama-like shape around a hidden size."""
    head_dim = 128 if hidden >= 2048 else 64
    kv_heads = max(1, hidden // head_dim // 4)
    return Shape(hidden, 4 * kv_heads, kv_heads, head_dim, 4 * hidden, min(103424, 32 * hidden))


def least_bytes(example, result):
    """Count each input and output once. Of a cache that is written, only the new entries count."""
    skipped = ("key_cache", "value_cache", "cos_sin") if example.stage == "qkv" else ()
    tensors = [
        stored(value)
        for name, value in example.arguments.items()
        if torch.is_tensor(value) and name not in skipped
    ]
    tensors += [example.arguments[name][..., :1, :] for name in skipped]
    return sum(t.nbytes for t in (*tensors, *(result if isinstance(result, tuple) else [result])))
