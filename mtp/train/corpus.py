"""The corpus: text that the base writes, stored with its hidden states, one shard per batch."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from mtp.decode.base_model import BaseRunner
from mtp.head.folder import replacing
from mtp.train.dialogue import Dialogues, Write
from mtp_kernels.cpu_linear import LinearTuner

# Rows and their length, cycled through. Long rows teach long contexts but cost more per token.
SHARD_SHAPES = ((192, 192), (112, 384), (160, 256), (80, 576))
_TOP_K = 100


@dataclass(frozen=True)
class Rows:
    """Texts of one length."""

    tokens: Tensor  # [rows, length]
    hidden: Tensor  # [rows, length, H]: the base's output at each token
    written: Tensor  # [rows, length]: true where the base chose the token, and was not given it


class Shard:
    """Rows on disk. Their hidden states are read only when asked for."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with safe_open(path, "pt") as file:
            self.tokens: Tensor = file.get_tensor("tokens").long()
            self.written: Tensor = file.get_tensor("written").clone()

    def read(self, start: int, stop: int, device: torch.device) -> Rows:
        with safe_open(self.path, "pt") as file:
            hidden = file.get_slice("hidden")[start:stop].to(device, torch.float32)
        return Rows(self.tokens[start:stop].to(device), hidden, self.written[start:stop].to(device))


def end_token_ids(base: PreTrainedModel) -> frozenset[int]:
    ends = base.generation_config.eos_token_id if base.generation_config else None
    return frozenset([ends] if isinstance(ends, int) else ends or [])


def plan_shards(total_tokens: int, max_length: int) -> list[tuple[int, int]]:
    """Return the rows and length of each shard of a corpus of about `total_tokens`."""
    plan: list[tuple[int, int]] = []
    while total_tokens > 0:
        rows, length = SHARD_SHAPES[len(plan) % len(SHARD_SHAPES)]
        length = min(length, max_length)
        plan.append((min(rows, max(2, -(-total_tokens // length))), length))
        total_tokens -= plan[-1][0] * length
    return plan


def write_corpus(
    base: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    folder: Path,
    plan: list[tuple[int, int]],
    seed: int,
    advance: Callable[[int], None],
) -> list[Shard]:
    """Write the planned shards that `folder` lacks. `advance` is told of each token done."""
    end_ids = end_token_ids(base)
    dialogues = Dialogues(tokenizer, end_ids)
    folder.mkdir(parents=True, exist_ok=True)
    shards = []
    for index, (count, length) in enumerate(plan):
        path = folder / f"{index:05}.safetensors"
        if path.exists():
            advance(count * length)
        else:
            rng = random.Random(f"{seed}/{index}")
            rows = _write_rows(base, dialogues, end_ids, count, length, rng, advance)
            tensors = {"tokens": rows.tokens.int(), "hidden": rows.hidden, "written": rows.written}
            with replacing(path) as partial:
                save_file(tensors, partial)
        shards.append(Shard(path))
    return shards


@torch.inference_mode()
def _write_rows(
    base: PreTrainedModel,
    dialogues: Dialogues,
    end_ids: frozenset[int],
    count: int,
    length: int,
    rng: random.Random,
    advance: Callable[[int], None],
) -> Rows:
    """Advance all rows one token per pass, given or written, so that none needs padding."""
    start = len(dialogues.prefix)
    if start >= length // 2:
        raise ValueError(
            f"the chat template's {start} opening tokens leave no room in a row of {length}; "
            "train with a tokenizer whose template has a shorter system prompt"
        )
    runner = BaseRunner(base, length, LinearTuner())
    logits, opening = runner.forward(torch.tensor([dialogues.prefix], device=base.device), keep=1)
    runner.cache.batch_repeat_interleave(count)
    logits = logits.expand(count, -1, -1).clone()

    tokens = torch.empty(count, length, dtype=torch.long)
    hidden = torch.empty(count, length, opening.shape[-1], dtype=torch.bfloat16)
    written = torch.zeros(count, length, dtype=torch.bool)
    tokens[:, :start], hidden[:, :start] = torch.tensor(dialogues.prefix), opening
    advance(count * start)

    generator = torch.Generator().manual_seed(rng.getrandbits(63))
    scripts = [dialogues.script(random.Random(rng.getrandbits(63)), length) for _ in range(count)]
    wanted = [next(script) for script in scripts]
    for position in range(start, length):
        chosen = _choose(logits[:, 0], wanted, end_ids, generator)
        tokens[:, position] = torch.tensor(chosen)
        written[:, position] = torch.tensor([isinstance(want, Write) for want in wanted])
        logits, states = runner.forward(tokens[:, position, None].to(base.device), keep=1)
        hidden[:, position] = states[:, 0]
        wanted = [script.send(token) for script, token in zip(scripts, chosen, strict=True)]
        advance(count)
    return Rows(tokens, hidden, written)


def _choose(
    logits: Tensor, wanted: list[int | Write], end_ids: frozenset[int], generator: torch.Generator
) -> list[int]:
    requests = [want if isinstance(want, Write) else Write(0.0, True) for want in wanted]
    scores, ids = (x.cpu() for x in logits.topk(min(_TOP_K, logits.shape[-1])))
    if not scores[:, 0].isfinite().all():
        raise FloatingPointError(
            "the base's logits are not finite; if it ran in float16, start a new run with "
            "--dtype bfloat16 or float32"
        )
    is_end = torch.isin(ids, torch.tensor(sorted(end_ids), dtype=torch.long))
    may_end = torch.tensor([[request.may_end] for request in requests])
    temperature = torch.tensor([[max(request.temperature, 1e-4)] for request in requests])
    scores = scores.float().masked_fill(is_end & ~may_end, -torch.inf) / temperature
    drawn = ids.gather(1, torch.multinomial(scores.softmax(-1), 1, generator=generator))
    return [
        token if isinstance(want, Write) else want
        for want, token in zip(wanted, drawn[:, 0].tolist(), strict=True)
    ]
