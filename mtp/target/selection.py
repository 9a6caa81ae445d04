"""Which target applies. That is decided at every call, as people change models between calls."""

import warnings
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel
from transformers.cache_utils import LinearAttentionLayer

from mtp.block.cache import GRANULE, KeyValueCache
from mtp.block.graphs import Capture, GraphPool, Graphs, capture_for, unforgiving
from mtp.block.recurrent import RecurrentCache
from mtp.block.rope import Rope
from mtp.target.abilities import Verdicts
from mtp.target.checks import EVERY_SHAPE, ONE_SHAPE, NoReferenceError, Shape, Trial
from mtp.target.fused import FusedTarget, Workspace
from mtp.target.general import GeneralTarget
from mtp.target.interface import Target
from mtp.target.layers import UNLIMITED
from mtp.target.prompts import PromptBatch
from mtp.target.reader import Gains
from mtp.target.runner import takes_positions
from mtp.target.stock import NotFusableError
from mtp.target.weights import BaseWeights, read_weights
from mtp_kernels.backend import ResolvedBackend, gpu_failure, obstacle

_TEXTS = 4


class _Fusion(NamedTuple):
    weights: BaseWeights
    backend: ResolvedBackend
    identity: Hashable  # Graphs stay valid for as long as this is the same.


class Targets:
    """Makes one base's targets, and remembers its checks and graphs, but none of its weights."""

    def __init__(
        self,
        backend: ResolvedBackend | None = None,
        capture: Capture | None = None,
        takes_bf16: bool = False,
        is_thorough: bool = False,
    ) -> None:
        """By default, the kernels and the graphs are those of the base's device.

        `takes_bf16` is for text that needn't equal fp32's: see `Weight`. If it `is_thorough`,
        a CPU's first use is checked as a GPU's is.
        """
        self._backend, self._capture, self._takes_bf16 = backend, capture, takes_bf16
        self._is_thorough = is_thorough
        self._failures: dict[Hashable, str | None] = {}
        self._gains: Gains = {}
        self._verdicts, self._graphs = Verdicts(), GraphPool[Workspace]()

    @property
    def has_failed(self) -> bool:
        """Whether the kernels have failed a check, and so aren't to be trusted with drafts."""
        return any(self._failures.values())

    def is_thorough(self, device: torch.device) -> bool:
        """Whether first use on that device checks passes of every size, and the drafter too."""
        return self._is_thorough or device.type == "cuda"

    def obstacle(self, base: PreTrainedModel) -> str | None:
        """Say why the fused target doesn't apply to this base, or return None if it does."""
        try:
            self._fusion(base)
        except NotFusableError as error:
            return str(error)
        return None

    def open(
        self,
        base: PreTrainedModel,
        prompt: PromptBatch,
        room: int,
        shared: Target | None = None,
        taps: tuple[int, ...] = (),
    ) -> tuple[Target, str]:
        """Return a target to add the prompts to, and if it is the general one, the reason.

        That is `shared` if it takes them. `taps` are layers whose inputs it is to give too.
        Raises `UndraftableError` if neither target would give
        plain decoding's logits.
        """
        try:
            if isinstance(shared, FusedTarget) and not prompt.cached:
                _check_prompt(shared.weights, prompt)
                return shared, ""
            fusion = self._fusion(base)
            _check_prompt(fusion.weights, prompt)
        except NotFusableError as error:
            self._graphs.take(None)
            prompt = prompt if takes_positions(base) else replace(prompt, positions=None)
            abilities = self._verdicts.abilities(base, prompt)
            return GeneralTarget(base, prompt, room, abilities, taps), str(error)
        assert prompt.positions is not None
        rope, batch = fusion.weights.rope(int(prompt.positions.max())), len(prompt.mask)
        key = (fusion.identity, batch, tuple(rope.frequencies.tolist()), rope.scale, taps)
        capture = self._capture or capture_for(base.device)
        workspace = self._graphs.take(key) or _workspace(key, fusion, rope, batch, capture)
        return FusedTarget(fusion.weights, fusion.backend, workspace, taps), ""

    def close(self, target: Target) -> None:
        """Keep the graphs of a target that has ended well, for the next."""
        if isinstance(target, FusedTarget) and target.workspace.graphs is not None:
            self._graphs.put(target.workspace.key, target.workspace)

    @torch.inference_mode()
    def _fusion(self, base: PreTrainedModel) -> _Fusion:
        weights = read_weights(base, self._gains, self._takes_bf16)
        device = weights.embeddings.device
        if device.type not in ("cpu", "cuda"):
            raise NotFusableError(f"our kernels run on a CPU or CUDA, and not on {device.type}")
        if torch.is_autocast_enabled(device.type):
            raise NotFusableError("autocast changes the model's arithmetic; generate outside it")
        if min(weights.windows) < 2:
            raise NotFusableError("the model's window holds only one token")
        backend = self._backend or ("cpu" if device.type == "cpu" else "triton")
        if backend != "torch" and (cause := obstacle(backend, [weights.embeddings])):
            raise NotFusableError(f"it {cause}")
        if (
            device.type == "cuda"
            and backend == "triton"
            and (cause := gpu_failure(weights.tensors))
        ):
            raise NotFusableError(f"Triton can't run: {cause}")
        kind, addresses = weights.describe()
        fusion = _Fusion(weights, backend, (kind, addresses))
        if kind not in self._failures:
            try:
                self._failures[kind] = self._check(base, fusion)
            except NoReferenceError as error:  # The base may be mended before the next call.
                raise NotFusableError(str(error)) from error
        if failure := self._failures[kind]:
            raise NotFusableError(failure)
        return fusion

    def _check(self, base: PreTrainedModel, fusion: _Fusion) -> str | None:
        shapes = EVERY_SHAPE if self.is_thorough(base.device) else ONE_SHAPE
        # Rounding can send a token to another expert, turn the sign of what a recurrence recalls,
        # or just be large in one of many trials. A fault would show on every text.
        is_touchy = fusion.weights.deltas or any(block.moe for block in fusion.weights.blocks)
        texts = _TEXTS if is_touchy or len(shapes) > 1 else 1
        failures = (self._failure(base, fusion, shape, texts) for shape in shapes)
        if failure := next(filter(None, failures), None):
            warnings.warn(
                f"fused-mtp's kernels are not used for this model, as {failure}. Its own forward "
                "gives the same text, more slowly.",
                stacklevel=1,
            )
        return failure

    def _failure(
        self, base: PreTrainedModel, fusion: _Fusion, shape: Shape, texts: int
    ) -> str | None:
        def start(_: PromptBatch) -> Target:
            capture, rope = self._capture or capture_for(base.device), fusion.weights.rope(0)
            capture = capture and unforgiving(capture)
            workspace = _workspace(None, fusion, rope, shape.batch, capture, shape.granule)
            return FusedTarget(fusion.weights, fusion.backend, workspace)

        for text in range(texts):
            trial = Trial.at_once(base, text, shape)
            trial = trial.allowing_for(base) if text else trial  # Most pass without that cost.
            if not (failure := trial.disagreement(start, trees=True)):
                break
        return failure


def _workspace(
    key: Hashable,
    fusion: _Fusion,
    rope: Rope,
    batch: int,
    capture: Capture | None,
    granule: int = GRANULE,
) -> Workspace:
    weights, like = fusion.weights, fusion.weights.embeddings.new_empty(0)
    activations = like.float() if fusion.backend == "cpu" else like
    if fusion.backend == "cpu":
        from mtp_kernels.cpu_ops.processor import CONVERTS_FP16  # A GPU machine may lack Numba.

        # In fp32, a few thousand tokens would outweigh a quantised model itself.
        like = like.half() if weights.is_quantized and CONVERTS_FP16 else like.float()
    layers, kv_heads = len(weights.attentions), weights.kv_heads
    cache = KeyValueCache(layers, batch, kv_heads, rope, like, weights.head_dim, granule)
    rules = [mixer.rule for mixer in weights.deltas.values()]
    recurrent = RecurrentCache(len(rules), rules[0], cache, activations) if rules else None
    return Workspace(key, cache, recurrent, capture and Graphs(capture, cache))


def _rows_and_heads(layer: Any) -> tuple[int, ...] | None:
    if isinstance(layer, LinearAttentionLayer):
        held = layer.recurrent_states[0]
    else:
        held = layer.keys if layer.get_seq_length() else None
    return None if held is None else tuple(held.shape[:2])


def _check_prompt(weights: BaseWeights, prompt: PromptBatch) -> None:
    mask, positions = prompt.mask, prompt.positions
    if prompt.inputs.shape[2:] not in ((), weights.embeddings.shape[1:]):
        raise ValueError(
            f"inputs_embeds must be [batch, seq, {weights.embeddings.shape[1]}] for this model, "
            f"got {list(prompt.inputs.shape)}"
        )
    if prompt.cached:
        heads = {n: mixer.rule.key_heads * mixer.rule.group for n, mixer in weights.deltas.items()}
        shapes = [(len(mask), heads.get(n, weights.kv_heads)) for n in range(len(weights.blocks))]
        if list(map(_rows_and_heads, prompt.cache_layers)) != shapes:
            raise ValueError("the cache is of another model or batch size; pass its own, or none")
    if not mask.any(1).all():
        raise NotFusableError("a prompt is masked entirely")
    if (weights.deltas or min(weights.windows) < UNLIMITED) and (mask[:, :-1] & ~mask[:, 1:]).any():
        where = "recurrent layers" if weights.deltas else "sliding window"
        raise NotFusableError(f"masked tokens inside a prompt count in the model's {where}")
    if prompt.planes is not None and prompt.planes.any():
        raise NotFusableError("the prompt has images, which give positions several axes")
    # Their angles come from a table.
    limit = max(weights.context, mask.shape[1])
    if (
        positions is None
        or positions.is_floating_point()
        or not 0 <= positions.min() <= positions.max() < limit
    ):
        raise NotFusableError("position_ids lie outside the model's context")
