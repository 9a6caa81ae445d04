"""Finding a block's weights in a family's decoder layer, where they lie."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from mtp.block.families import Family
from mtp.block.weights import AttentionWeights, BlockWeights, DeltaWeights, MlpWeights, MoeWeights
from mtp_kernels.delta import DeltaRule, places_for
from mtp_kernels.experts import Experts, Router
from mtp_kernels.settings import Norm, Scoring
from mtp_kernels.weight import Weight


class LayerReader(ABC):
    """Knows which module is what. A subclass takes tensors from modules, and may check them."""

    def __init__(self, family: Family, eps: float) -> None:
        """`eps` is for the norms of the residual stream."""
        self._family, self._eps = family, eps

    @abstractmethod
    def weight(self, linear: Any) -> Weight: ...

    @abstractmethod
    def tensor(self, module: Any, name: str) -> Tensor:
        """Take a small one, which may be fp32 in any model."""

    @abstractmethod
    def gain(self, norm: Any) -> Tensor:
        """Take what an RMSNorm multiplies by."""

    @abstractmethod
    def experts(self, module: Any) -> Experts: ...

    def expect(self, module: Any, kind: str) -> Any:
        """Return a module that must be of the family's class with that ending."""
        return module

    def projections(
        self, module: Any, runs: tuple[int, ...]
    ) -> tuple[list[Weight], tuple[int, ...]]:
        """Take the matrices of a gated delta layer's projection, and the runs that they hold."""
        return [self.weight(module)], runs

    def delta_out(self, linear: Any) -> tuple[Weight, bool]:
        """Take a gated delta layer's last matrix, and say whether its heads are tiled."""
        return self.weight(linear), False

    def block(self, layer: Any, window: int | None = None) -> BlockWeights:
        self.expect(layer, "DecoderLayer")
        is_delta = getattr(layer, "block_type", None) == "linear_attention"
        return BlockWeights(
            self.norm(layer.input_layernorm),
            self._delta(layer.linear_attn)
            if is_delta
            else self._attention(layer.self_attn, window),
            self.norm(layer.post_attention_layernorm),
            *self._ffn(getattr(layer, self._family.ffn)),
        )

    def norm(self, module: Any) -> Norm:
        return Norm(self.gain(module), self._eps)

    def _attention(self, module: Any, window: int | None) -> AttentionWeights:
        family, has_norms = self._family, self._family.head_norms
        self.expect(module, "Attention")
        has_norms = getattr(module, has_norms) if isinstance(has_norms, str) else has_norms
        scale = None if module.scaling == module.head_dim**-0.5 else module.scaling
        return AttentionWeights(
            qkv=tuple(map(self.weight, (module.q_proj, module.k_proj, module.v_proj))),
            out=self.weight(module.o_proj),
            interleaved=family.interleaved,
            query_gain=self.gain(module.q_norm) if has_norms else None,
            key_gain=self.gain(module.k_norm) if has_norms else None,
            scoring=Scoring(window, scale, family.is_gated),
        )

    def _delta(self, module: Any) -> DeltaWeights:
        self.expect(module, "GatedDeltaNet")
        parts = [self.projections(getattr(module, name), runs) for name, runs in self._family.delta]
        heads, norm = module.num_k_heads, self.expect(module.norm, "RMSNormGated")
        sizes = heads, module.num_v_heads // heads, module.head_k_dim, module.head_v_dim
        out, is_tiled = self.delta_out(module.out_proj)
        rule = DeltaRule(
            *sizes,
            places_for(*sizes, tuple(run for _, runs in parts for run in runs)),
            self.tensor(module.conv1d, "weight").flatten(1),
            self.tensor(module, "A_log"),
            self.tensor(module, "dt_bias"),
            Norm(self.tensor(norm, "weight"), norm.variance_epsilon),
            is_tiled,
        )
        return DeltaWeights(tuple(weight for weights, _ in parts for weight in weights), out, rule)

    def _ffn(self, module: Any) -> tuple[MlpWeights | None, MoeWeights | None]:
        names = self._family.moe
        if names is None or not hasattr(module, "experts"):
            return self._mlp(module), None
        self.expect(module, names.block_class)
        gate = self.expect(getattr(module, names.router), names.router_class)
        statics = self.expect(getattr(gate, names.statics), "Statics") if names.statics else gate
        correction = self.tensor(statics, names.correction).flatten() if names.correction else None
        router = Router(Weight(self.tensor(gate, "weight")), gate.top_k, correction=correction)
        moe = MoeWeights(names.routing(router, gate), self.experts(module.experts))
        if (shared := getattr(module, names.shared) if names.shared else None) is None:
            return None, moe
        mlp = self._mlp(shared)._replace(
            share=self.weight(getattr(module, names.share)) if names.share else None
        )
        return mlp if mlp.gate_up[0].outputs else None, moe

    def _mlp(self, module: Any) -> MlpWeights:
        self.expect(module, "MLP")
        gate_up = self.weight(module.gate_proj), self.weight(module.up_proj)
        return MlpWeights(gate_up, self.weight(module.down_proj))
