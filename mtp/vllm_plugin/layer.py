"""One step of the head, from tokens and states to its own states: what vLLM compiles."""

from collections.abc import Mapping

from torch import Tensor, nn
from vllm.compilation.decorators import support_torch_compile
from vllm.config import VllmConfig

from mtp.head.config import HeadConfig
from mtp.vllm_plugin.block import FusedBlock
from mtp.vllm_plugin.family_block import FamilyBlock
from mtp.vllm_plugin.options import backend_of
from mtp.vllm_plugin.storage import Storage
from mtp_kernels.settings import Norm


class NotYetShared(nn.Module):
    """Holds the place of one of the target's layers, until vLLM puts that in."""

    weight = None  # vLLM 0.32 looks at it first.


# The CPU kernels are compiled already, and read memory by address, which Dynamo can't trace.
@support_torch_compile(enable_if=lambda vllm_config: backend_of(vllm_config) != "cpu")
class PagedHeadLayer(nn.Module):
    """Nothing here is given the target's quantisation: a head is stored unquantised."""

    def __init__(
        self, *, vllm_config: VllmConfig, prefix: str, config: HeadConfig, storage: Storage
    ) -> None:
        super().__init__()
        self.config, self.storage = config, storage
        self.embed_tokens: nn.Module = NotYetShared()
        self.block = (
            FamilyBlock(vllm_config, prefix, config)
            if config.block_config
            else FusedBlock(vllm_config, prefix, config, storage)
        )

    def load(self, state: Mapping[str, Tensor]) -> None:
        """Take this rank's part of the first layer of a `Head.state_dict()`."""
        config, storage, first = self.config, self.storage, "layers.0."
        own = {k.removeprefix(first): v for k, v in state.items() if k.startswith(first)}
        gains = (storage.put(config.gain(own[name])) for name in ("embed_gain", "hidden_gain"))
        self.norms = tuple(Norm(gain, config.rms_norm_eps) for gain in gains)
        self.projection = storage.weight(own["projection"])
        self.block.load(own)
        final_gain = storage.put(config.gain(state["final_gain"]))
        self.final_norm = Norm(final_gain if config.final_norm else None, config.rms_norm_eps)

    def embed(self, token_ids: Tensor) -> Tensor:
        embeds: Tensor = self.embed_tokens(token_ids)
        scale = self.config.embedding_scale
        # On vLLM's transformers back end, Gemma's layer applies the scale itself.
        is_scaled = scale == 1 or hasattr(self.embed_tokens, "embed_scale")
        return embeds if is_scaled else embeds * scale

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        hidden_states: Tensor,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor:
        """Map [tokens] ids and positions, and [tokens, H] states, to [tokens, H]."""
        x = self.block(self.join(input_ids, positions, hidden_states, inputs_embeds), positions)
        return self.storage.ops.norm(x, self.final_norm)

    def join(
        self, token_ids: Tensor, positions: Tensor, hidden: Tensor, embeds: Tensor | None
    ) -> Tensor:
        embeds = self.embed_at(token_ids, positions, embeds)
        return self.storage.ops.concat(embeds, hidden, self.norms, self.projection, False)

    def embed_at(self, token_ids: Tensor, positions: Tensor, embeds: Tensor | None) -> Tensor:
        embeds = self.embed(token_ids) if embeds is None else embeds
        if self.config.zero_first_embedding:
            return embeds.masked_fill((positions == 0)[:, None], 0)
        return embeds
