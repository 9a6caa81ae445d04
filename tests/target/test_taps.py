"""The states of inner layers, against transformers' `hidden_states`."""

import pytest
import torch
from torch.testing import assert_close

from mtp.target.interface import Tree, prefill
from mtp.target.selection import Targets
from tests import bases, tiny

TAPS = (2, 0, 1)


@pytest.mark.parametrize("way", ["fused", "graphs", "general"])
@pytest.mark.parametrize("family", ["qwen3", "granitemoe"])
@torch.no_grad()
def test_both_targets_give_the_tapped_layers_inputs_and_then_the_final_state(family, way):
    base = bases.random_base(family, 0, num_hidden_layers=3)
    base, text = bases.hooked(base) if way == "general" else base, tiny.random_ids(1, 12)
    targets = Targets(capture=tiny.replaying_capture if way == "graphs" else None)
    target, _ = targets.open(base, prompt := bases.prompt_batch(text[:, :9]), 8, taps=TAPS)
    target.add(prompt, 8)
    first = prefill(target, 4)[0].states
    later = target.forward({0: Tree(text[0, 9:].tolist(), [-1, 0, 1])}, {})[0].states
    states = base(text, output_hidden_states=True).hidden_states
    expected = torch.cat([states[tap][0] for tap in (*TAPS, -1)], 1)
    assert (target.name == "general") == (way == "general")
    assert_close(torch.cat([first, later]), expected, atol=2e-4, rtol=2e-4)
