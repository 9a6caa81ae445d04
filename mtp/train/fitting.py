"""The training loop: it keeps to a deadline, saves its state, and remembers the best head."""

import time
from collections import deque
from dataclasses import asdict
from pathlib import Path
from pickle import UnpicklingError
from statistics import fmean
from typing import Any

import torch
from rich.progress import Progress
from torch import Tensor

from mtp.train.corpus import Rows
from mtp.train.folder import RunFolder
from mtp.train.held_out import quick_acceptance, tokens_per_pass
from mtp.train.report import CURVE_FILE, Point, percentages, plot_curve
from mtp.train.storage import durably
from mtp.train.team import Team
from mtp.train.trainer import Trainer

SAVED_DTYPE = torch.bfloat16
STEPS_BETWEEN_CHECKS = 40  # A check takes less time than a step.
SECONDS_BETWEEN_SAVES = 60
_MAX_SAVING_SHARE = 0.05  # of the time: a large head on a slow disk is saved less often
_MAX_STARTING_SHARE = 0.1  # for reading a sample, whose states may have to be computed
# A few pieces can't tell two similar heads apart, and then the later one is the better guess.
_CHECK_NOISE = 0.02
# Left at the end, in steps: for a last check, and for a measurement on the whole vocabulary.
_CLOSING_STEPS = 4


def read_state(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except (EOFError, OSError, RuntimeError, UnpicklingError) as error:
        raise ValueError(f"{path} is damaged; delete it to train again on the corpus") from error


class Fitting:
    def __init__(
        self, trainer: Trainer, held_out: list[Rows], folder: RunFolder, team: Team
    ) -> None:
        self.curve: list[Point] = []
        self.best: dict[str, Tensor] = {}
        self.best_step = 0
        self._trainer, self._held_out, self._folder, self._team = trainer, held_out, folder, team
        self._losses: list[float] = []
        self._saved_at, self.saving_seconds = time.monotonic(), 0.0

    def begin(self, state: dict[str, Any] | None, deadline: float) -> None:
        if state is None:
            now = time.monotonic()
            self._trainer.start(now + _MAX_STARTING_SHARE * (deadline - now))
        else:
            self._trainer.load_state_dict(state)
            self.curve = [Point(**point) for point in state.get("curve", [])]
            self.best, self.best_step = state.get("best", {}), state.get("best_step", 0)
            self._losses = state.get("losses", [])
        if not self.curve:
            self._check()
        self._save()

    def run(self, deadline: float, progress: Progress) -> None:
        """Train until the last epoch ends, or so that the run can be closed by `deadline`."""
        trainer = self._trainer
        task = progress.add_task("Training", completed=trainer.steps_done)
        seconds: deque[float] = deque(maxlen=2 * STEPS_BETWEEN_CHECKS)
        while trainer.share_done < 1:
            started = time.monotonic()
            left = deadline - started - 2 * self.saving_seconds
            # Until a step has been timed, any time at all is taken to be enough.
            in_time = left / max(fmean(seconds) if seconds else 0, 1e-9) - _CLOSING_STEPS
            steps_left = int(min(trainer.steps_left, *self._team.gather(in_time)))
            if steps_left < 1:
                break
            self._losses.append(trainer.step(steps_left))
            progress.update(
                task,
                completed=trainer.steps_done,
                total=trainer.steps_done + steps_left - 1,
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

    def _check(self) -> None:
        trainer = self._trainer
        shares = quick_acceptance(trainer.head, self._held_out, trainer.frequent)
        loss = round(fmean(self._losses), 4) if self._losses else None
        self.curve.append(Point(trainer.steps_done, trainer.tokens_done, loss, shares))
        self._losses = []
        peak = max(tokens_per_pass(point.acceptance) for point in self.curve)
        if tokens_per_pass(shares) >= (1 - _CHECK_NOISE) * peak:
            weights = trainer.head.state_dict()
            self.best = {name: w.to("cpu", SAVED_DTYPE, copy=True) for name, w in weights.items()}
            self.best_step = trainer.steps_done

    def _is_time_to_save(self) -> bool:
        pause = max(SECONDS_BETWEEN_SAVES, self.saving_seconds / _MAX_SAVING_SHARE)
        return time.monotonic() - self._saved_at > pause

    def _save(self) -> None:
        if not self._team.leads:
            return
        started = time.monotonic()
        state = self._trainer.state_dict() | {
            "config": asdict(self._trainer.head.config),
            "curve": [asdict(point) for point in self.curve],
            "losses": self._losses,
            "best": self.best,
            "best_step": self.best_step,
        }
        # Through a Python file, a failure keeps its cause.
        with durably(self._folder.state) as partial, partial.open("wb") as file:
            torch.save(state, file)
        plot_curve(self.curve, self._folder.path / CURVE_FILE)
        self._saved_at = time.monotonic()
        self.saving_seconds = self._saved_at - started


def _describe(point: Point) -> str:
    return (
        f"Step {point.step}: loss {point.loss:.2f}, "
        f"held-out drafts right {percentages(point.acceptance)}"
    )
