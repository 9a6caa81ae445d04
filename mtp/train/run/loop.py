"""The training loop: it keeps to a deadline, saves its state, and remembers the best head."""

import time
from collections import deque
from dataclasses import asdict
from statistics import fmean
from typing import Any

import torch
from rich.progress import Progress
from torch import Tensor

from mtp.train.corpus.shards import Microbatch
from mtp.train.distributed import World
from mtp.train.objective.held_out import expected_length, measure, quick_acceptance
from mtp.train.run.folder import RunFolder
from mtp.train.run.report import CURVE_FILE, Point, percentages, plot_curve
from mtp.train.run.trainer import Trainer

SAVED_DTYPE = torch.bfloat16
STEPS_BETWEEN_CHECKS = 40  # A check takes less time than a step.
SECONDS_BETWEEN_SAVES = 60
_MAX_SAVING_SHARE = 0.05  # of the time: a large head on a slow disk is saved less often
_MAX_STARTING_SHARE = 0.1  # for reading a sample, whose states may have to be computed
_MAX_MEASURING_SHARE = 0.12  # for the figures at the end
# A few texts can't tell two similar heads apart, and then the later one is the better guess.
_CHECK_NOISE = 0.02
_CLOSING_STEPS = 1  # The time that is left for a last check.


class TrainingLoop:
    def __init__(
        self, trainer: Trainer, held_out: list[Microbatch], folder: RunFolder, world: World
    ) -> None:
        self.curve: list[Point] = []
        self.best: dict[str, Tensor] = {}
        self.best_step = 0
        # The `weights` and `draft_vocab` of the head that --init named.
        self.initial: dict[str, Any] | None = None
        self._trainer, self._held_out, self._folder, self._world = trainer, held_out, folder, world
        self._losses: list[float] = []
        self._saved_at, self.saving_seconds = time.monotonic(), 0.0

    def begin(self, state: dict[str, Any] | None, is_trained: bool, deadline: float) -> None:
        """Resume from `state`, or else start with a head that `is_trained` already, or is new."""
        if state is not None:
            self._trainer.load_state_dict(state)
            self.curve = [Point(**point) for point in state["curve"]]
            self.best, self.best_step = state["best"], state["best_step"]
            self._losses, self.initial = state["losses"], state["initial"]
        elif is_trained:
            vocab = self._trainer.head.draft_vocab
            vocab = None if vocab is None else vocab.cpu()
            self.initial = {"weights": self._weights(), "draft_vocab": vocab}
        else:
            now = time.monotonic()
            self._trainer.start(now + _MAX_STARTING_SHARE * (deadline - now))
        if not self.curve:
            self._check()
        self._save()

    def run(self, deadline: float, progress: Progress) -> None:
        """Train until the last epoch ends, or so that the run can be closed by `deadline`."""
        trainer = self._trainer
        task = progress.add_task("Training", completed=trainer.steps_done, total=None)
        seconds: deque[float] = deque(maxlen=2 * STEPS_BETWEEN_CHECKS)
        deadline -= self._measuring_seconds(deadline)
        while trainer.share_done < 1:
            started = time.monotonic()
            left = deadline - started - 2 * self.saving_seconds
            # Until a step has been timed, any time at all is taken to be enough.
            in_time = left / max(fmean(seconds) if seconds else 0, 1e-9) - _CLOSING_STEPS
            steps_left = int(min(trainer.steps_left, *self._world.all_gather(in_time)))
            # The last step is the one that ends the schedule, so that the run counts as finished.
            if steps_left < 1 and not seconds:
                break
            self._losses.append(trainer.step(max(1, steps_left)))
            progress.update(
                task,
                completed=trainer.steps_done,
                total=trainer.steps_done + steps_left - 1 if seconds else None,
                description=f"Training, loss {self._losses[-1]:.2f}",
            )
            if trainer.steps_done % STEPS_BETWEEN_CHECKS == 0:
                self._check()
                if not progress.disable:
                    progress.console.print(_describe(self.curve[-1]), highlight=False)
            if self._is_time_to_save():
                self._save()
            seconds.append(time.monotonic() - started)
        progress.update(task, total=trainer.steps_done)
        if self._losses:
            self._check()
        if seconds:
            self._save()

    def _measuring_seconds(self, deadline: float) -> float:
        started = time.monotonic()
        if not started < deadline < float("inf"):
            return 0.0
        measure([self._trainer.head], self._held_out[:1])
        heads = 1.5 if self.initial else 1  # Two heads share the base's choices.
        needed = (time.monotonic() - started) * len(self._held_out) * heads
        return min(needed, _MAX_MEASURING_SHARE * (deadline - started))

    def _check(self) -> None:
        trainer = self._trainer
        shares = quick_acceptance(trainer.head, self._held_out, trainer.frequent)
        loss = round(fmean(self._losses), 4) if self._losses else None
        self.curve.append(Point(trainer.steps_done, trainer.tokens_done, loss, shares))
        self._losses = []
        peak = max(expected_length(point.acceptance) for point in self.curve)
        if expected_length(shares) >= (1 - _CHECK_NOISE) * peak:
            self.best, self.best_step = self._weights(), trainer.steps_done

    def _weights(self) -> dict[str, Tensor]:
        """Buffers, such as a router's bias, keep their precision."""
        head = self._trainer.head
        weights = {name: w.detach().to(SAVED_DTYPE) for name, w in head.named_parameters()}
        return {name: w.to("cpu", copy=True) for name, w in (head.state_dict() | weights).items()}

    def _is_time_to_save(self) -> bool:
        pause = max(SECONDS_BETWEEN_SAVES, self.saving_seconds / _MAX_SAVING_SHARE)
        return time.monotonic() - self._saved_at > pause

    def _save(self) -> None:
        if not self._world.is_main:
            return
        started = time.monotonic()
        state = self._trainer.state_dict() | {
            "config": asdict(self._trainer.head.config),
            "curve": [asdict(point) for point in self.curve],
            "losses": self._losses,
            "best": self.best,
            "best_step": self.best_step,
            "initial": self.initial,
        }
        self._folder.write_state(state)
        with self._folder.publishing() as staged:
            plot_curve(self.curve, staged / CURVE_FILE)
        self._saved_at = time.monotonic()
        self.saving_seconds = self._saved_at - started


def _describe(point: Point) -> str:
    return (
        f"Step {point.step}: loss {point.loss:.2f}, "
        f"held-out drafts right {percentages(point.acceptance)}"
    )
