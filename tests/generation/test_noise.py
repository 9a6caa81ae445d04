import sys

import torch

from mtp.generation.noise import Noise

CHANCES = torch.ones(2, 500)


def noise_that_was_read_ahead():
    torch.manual_seed(0)
    noise = Noise(torch.device("cpu"))
    noise.expect(*CHANCES.shape)
    noise.at(3)
    return noise


def test_draws_are_multinomials_without_calling_it(monkeypatch):
    torch.manual_seed(0)
    expected = [torch.multinomial(CHANCES, 1)[:, 0].tolist() for _ in range(4)], torch.rand(1)
    noise = noise_that_was_read_ahead()
    first = noise.draw(CHANCES)
    monkeypatch.delattr(torch, "multinomial")
    assert ([first, *(noise.draw(CHANCES) for _ in range(3))], torch.rand(1)) == expected


def test_what_another_thread_draws_at_any_moment_is_never_drawn_again():
    """A tracer stands in for that thread, and draws before one line after another."""
    many = 4 * CHANCES.numel()
    for moment in range(1, 12):
        noise, lines, others = noise_that_was_read_ahead(), [], []
        noise.draw(CHANCES)

        def trace(frame, event, _, lines=lines, others=others, moment=moment):
            if event == "line":
                lines.append(frame.f_lineno)
                if len(lines) == moment:
                    others.extend(torch.rand(many, dtype=torch.float64).tolist())
            return trace if frame.f_code is Noise.draw.__code__ else None

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            noise.draw(CHANCES)
        finally:
            sys.settrace(before)
        assert others or moment > 5
        assert set(others).isdisjoint(torch.rand(many, dtype=torch.float64).tolist())
