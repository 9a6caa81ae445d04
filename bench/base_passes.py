"""Single passes of a base that can be repeated: on the fused target, and in transformers."""

from contextlib import contextmanager

import torch

from mtp.target.interface import CPU_CHUNK, GPU_CHUNK, Tree, prefill
from mtp.target.prompts import PromptBatch
from mtp.target.runner import CACHE_NAMES
from mtp.target.selection import Targets
from mtp_kernels.compact import stored


class FusedPasses:
    def __init__(self, base, prompt, widest):
        """`prompt` is [1, seq], and a pass after it has at most `widest` rows."""
        self._base, self._widest, self._targets = base, widest, Targets()
        mask = torch.ones(prompt.shape, dtype=torch.bool)
        self._prompt = PromptBatch(prompt, mask.cumsum(1) - 1, mask)

    def _read(self):
        target, reason = self._targets.open(self._base, self._prompt, self._widest)
        if target.name != "fused":
            raise ValueError(f"the fused target doesn't apply, as {reason}")
        target.add(self._prompt, self._widest)
        chunk = CPU_CHUNK if self._base.device.type == "cpu" else GPU_CHUNK
        return target, prefill(target, chunk)[0].logits

    def read_prompt(self):
        """Do all that a call does for its prompt, the checks of the base included."""
        target, logits = self._read()
        self._targets.close(target)
        return logits

    @contextmanager
    def after_prompt(self):
        """Yield a function from tokens to their logits. It keeps none of them in the cache."""
        target, _ = self._read()

        def verify(tokens):
            return target.forward({0: Tree(tokens, list(range(-1, len(tokens) - 1)))}, {})[0].logits

        yield verify
        self._targets.close(target)


def plain_pass(base, prompt, token):
    """Return a function that gives transformers' logits for `token` after `prompt` [1, seq]."""
    output = base(prompt, use_cache=True, logits_to_keep=1)
    name = next(name for name in CACHE_NAMES if name in output)
    cache, ids = output[name], prompt.new_tensor([[token]])

    def run():
        logits = base(ids, **{name: cache}).logits[0]
        cache.crop(-1)
        return logits

    return run


def weights_read(base):
    """List the tensors that a pass reads whole. It looks up only a row of untied embeddings."""
    table = base.get_input_embeddings().weight
    is_tied = table is base.get_output_embeddings().weight
    return [stored(w.detach()) for w in base.parameters() if is_tied or w is not table]
