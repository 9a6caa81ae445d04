"""Writing the shards that a run's corpus lacks, until a deadline."""

import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rich.progress import Progress
from transformers import PreTrainedTokenizerBase

from mtp.data.sources import read_data
from mtp.train.corpus.dialogue import Dialogues
from mtp.train.corpus.encoding import Encoder
from mtp.train.corpus.jobs import Generator, Job, data_jobs, plan_shards, scripted_jobs
from mtp.train.corpus.local import LocalGenerator
from mtp.train.corpus.shards import STATE_DTYPE, Shard, write_shard
from mtp.train.distributed import World
from mtp.train.settings import Settings

_SERVER_SHARE = 0.65  # of the time that is left. The base then has to compute the states.


class Corpus(NamedTuple):
    shards: list[int]
    is_cut_short: bool  # by the deadline


class CorpusBuilder:
    def __init__(
        self,
        local: LocalGenerator,
        tokenizer: PreTrainedTokenizerBase,
        hidden_size: int,
        settings: Settings,
        folder: Path,
    ) -> None:
        self._local, self._tokenizer, self._hidden_size = local, tokenizer, hidden_size
        self._settings, self._folder = settings, folder
        self._generator: Generator = local
        if settings.server is not None:
            from mtp.train.corpus.remote import RemoteGenerator  # Only it needs urllib3.

            self._generator = RemoteGenerator(
                settings.server, settings.server_model, tokenizer, local.end_ids
            )

    def write(
        self, deadline: float, world: World, progress: Progress, fixed: Corpus | None = None
    ) -> Corpus:
        """Do this process's share of the jobs, and return the shards of all.

        A `fixed` corpus is complete: it regains the shards that it has lost, and gains no others.
        """
        only = fixed and fixed.shards
        if fixed and all(world.all_gather(all(self._path(i).exists() for i in fixed.shards))):
            return fixed
        task = progress.add_task("Writing the corpus", total=self._settings.tokens)
        self._generator.advance = lambda tokens: progress.advance(task, tokens * world.size)
        stems = (path.stem for path in self._folder.glob("*.safetensors"))
        last = max(only or [int(stem) for stem in stems if stem.isdecimal()], default=-1)
        # Where only time limits the corpus, a further shard is as good as the rest of a short one.
        completes_shards = only is None and bool(self._settings.tokens or self._settings.data)
        done, planned, written, has_time, is_cut_short = [], 0, 0, True, False
        for index, job in enumerate(self._jobs()):
            has_time = has_time and time.monotonic() < deadline
            if index > last and (only or not has_time or (job.is_filler and deadline == math.inf)):
                break
            planned += job.tokens
            if index % world.size != world.rank or (only and index not in only):
                continue
            path = self._path(index)
            held = _tokens_held(path, job)
            if not held or (held < job.tokens and completes_shards):
                has_time = has_time and self._write(job, path, planned, held, deadline)
                if not (has_time or held):
                    continue
                if has_time and not progress.disable and not progress.console.is_terminal:
                    progress.console.print(f"Wrote corpus shard {index}", highlight=False)
            shard = Shard(path)
            done.append(index)
            written += sum(shard.lengths())
            is_cut_short = is_cut_short or shard.planned_tokens() < job.tokens
            progress.update(task, completed=written * world.size)
        written = sum(world.all_gather(written))
        progress.update(task, total=written, completed=written)
        self._local.passes.release()
        shards = sorted(index for share in world.all_gather(done) for index in share)
        is_cut_short = any(world.all_gather(is_cut_short or not has_time))
        return Corpus(shards, fixed.is_cut_short if fixed else is_cut_short)

    def open(self, corpus: Corpus) -> list[Shard]:
        return [Shard(self._path(index), self._local.passes.prefill) for index in corpus.shards]

    def _jobs(self) -> Iterator[Job]:
        settings, context = self._settings, self._local.context
        if settings.data:
            encoder, records = Encoder(self._tokenizer, context), read_data(settings.data)
            return data_jobs(self._generator, encoder, records, settings.tokens, settings.seed)
        dialogues = Dialogues(self._tokenizer, self._local.end_ids)
        plan = plan_shards(settings.tokens, context)
        return scripted_jobs(self._generator, dialogues, plan, settings.seed)

    def _write(self, job: Job, path: Path, tokens_so_far: int, held: int, deadline: float) -> bool:
        """Write a shard, unless there is no time for more than the `held` tokens that it has."""
        state_bytes = tokens_so_far * self._hidden_size * STATE_DTYPE.itemsize
        with_states = state_bytes <= self._settings.max_state_bytes
        share = _SERVER_SHARE if self._settings.server else 1 - job.given_tokens / job.tokens
        now = time.monotonic()
        until = now + share * (deadline - now) if with_states and share else deadline
        drafted = job.write(until)
        is_whole = len(drafted) == job.texts and time.monotonic() < until
        texts = useful = [text for text in drafted if any(text.written)]
        if with_states:
            texts = self._local.with_states(useful, deadline)
        fulfils = job.tokens if is_whole and len(texts) == len(useful) else 0
        if not texts or (fulfils or sum(len(text.tokens) for text in texts)) <= held:
            return False
        write_shard(path, texts, with_states, job.source, fulfils)
        return True

    def _path(self, index: int) -> Path:
        return self._folder / f"{index:05}.safetensors"


def _tokens_held(path: Path, job: Job) -> int:
    """Return how much of the job the shard at `path` holds already."""
    shard = Shard(path) if path.exists() else None
    return shard.planned_tokens() if shard and shard.source == job.source else 0
