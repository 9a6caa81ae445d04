"""Writing the shards that a run's corpus lacks, until a deadline."""

import time
from collections.abc import Iterator
from pathlib import Path

from rich.progress import Progress
from transformers import PreTrainedTokenizerBase

from mtp.data.sources import read_data
from mtp.head.config import HeadConfig
from mtp.train.author import Author
from mtp.train.corpus import STATE_DTYPE, Shard, write_shard
from mtp.train.dialogue import Dialogues
from mtp.train.encoding import Encoder
from mtp.train.jobs import Job, data_jobs, plan_shards, scripted_jobs
from mtp.train.server import Server
from mtp.train.settings import Settings
from mtp.train.team import Team

# Of the time that is left, where a prefill has to follow the writing.
_WRITING_SHARE = 0.65


class CorpusWriter:
    def __init__(
        self,
        author: Author,
        tokenizer: PreTrainedTokenizerBase,
        config: HeadConfig,
        settings: Settings,
        folder: Path,
    ) -> None:
        self._author, self._tokenizer, self._config = author, tokenizer, config
        self._settings, self._folder = settings, folder
        self._voice: Author | Server = author
        if settings.server is not None:
            self._voice = Server(settings.server, settings.server_model, tokenizer, author.end_ids)

    def write(
        self, deadline: float, team: Team, progress: Progress, only: list[int] | None = None
    ) -> list[int]:
        """Do this process's share of the jobs, and return the numbers of the team's shards.

        `only` are the shards of a corpus that is complete, and gains no others.
        """
        if only is not None and all(team.gather(all(self._path(i).exists() for i in only))):
            return only
        task = progress.add_task("Writing the corpus", total=self._settings.tokens)
        self._voice.advance = lambda tokens: progress.advance(task, tokens * team.size)
        stems = (path.stem for path in self._folder.glob("*.safetensors"))
        last = max(only or [int(stem) for stem in stems if stem.isdecimal()], default=-1)
        # Where only time limits the corpus, a further shard is as good as the rest of a short one.
        completes_shards = only is None and bool(self._settings.tokens or self._settings.data)
        done, planned, written, has_time = [], 0, 0, True
        for index, job in enumerate(self._jobs()):
            has_time = has_time and time.monotonic() < deadline
            if index > last and (only or not has_time):
                break
            planned += job.tokens
            if index % team.size != team.rank or (only and index not in only):
                continue
            path = self._path(index)
            held = _tokens_held(path, job)
            if not held or (held < job.tokens and completes_shards):
                has_time = has_time and self._write(job, path, planned, held, deadline)
                if not (has_time or held):
                    continue
                if has_time and not progress.disable and not progress.console.is_terminal:
                    progress.console.print(f"Wrote shard {index}", highlight=False)
            done.append(index)
            written += sum(Shard(path).lengths())
            progress.update(task, completed=written * team.size)
        written = sum(team.gather(written))
        progress.update(task, total=written, completed=written)
        return sorted(index for share in team.gather(done) for index in share)

    def open(self, numbers: list[int]) -> list[Shard]:
        return [Shard(self._path(index), self._author.prefill) for index in numbers]

    def _jobs(self) -> Iterator[Job]:
        settings, context = self._settings, self._config.max_position_embeddings
        if settings.data:
            encoder = Encoder(self._tokenizer, context)
            return data_jobs(self._voice, encoder, read_data(settings.data), settings.tokens)
        dialogues = Dialogues(self._tokenizer, self._author.end_ids)
        plan = plan_shards(settings.tokens, context)
        return scripted_jobs(self._voice, dialogues, plan, settings.seed)

    def _write(self, job: Job, path: Path, tokens_so_far: int, held: int, deadline: float) -> bool:
        """Write a shard, unless there is no time for more than the `held` tokens that it has."""
        state_bytes = tokens_so_far * self._config.hidden_size * STATE_DTYPE.itemsize
        with_states = state_bytes <= self._settings.max_state_bytes
        now, settings = time.monotonic(), self._settings
        share = _WRITING_SHARE if with_states and (settings.data or settings.server) else 1.0
        until = now + share * (deadline - now)
        drafted = job.write(until)
        is_whole = len(drafted) == job.texts and time.monotonic() < until
        texts = useful = [text for text in drafted if any(text.written)]
        if with_states:
            texts = self._author.with_states(useful, deadline)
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
