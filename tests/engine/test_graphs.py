"""A GPU's round, on a CPU: what it replays, launches and waits for. None of this is a timing."""

import warnings
from contextlib import contextmanager

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mtp
from mtp.engine.runtime import Runtime
from tests import bases, tiny
from tests.generation.test_against_plain import padded

PROMPT = tiny.random_ids(1, 9)
READS = {
    "tolist",
    "item",
    "numpy",
    "cpu",
    "nonzero",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
}


class Device(TorchFunctionMode):
    """Takes graphs' outputs, and all that is made of them, to be on a device. Counts by round."""

    def __init__(self):
        super().__init__()
        self.rounds, self.captures, self.is_replaying, self._storages = [], 0, False, {}
        self.put(None)

    def put(self, _):
        self.rounds.append({"replays": 0, "reads": 0, "launches": 0})

    def end(self):
        pass

    def capture(self, function, device):
        self.captures += 1
        with self._replaying():
            outputs, replay = tiny.replaying_capture(function, device)
        self._place(outputs)

        def counted():
            self.rounds[-1]["replays"] += 1
            with self._replaying():
                replay()

        return outputs, counted

    def holds(self, values):
        with torch._C.DisableTorchFunction():
            tensors = filter(torch.is_tensor, tree_leaves(values))
            return any(t.untyped_storage().data_ptr() in self._storages for t in tensors)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not self.is_replaying and self.holds((args, kwargs)):
            if function.__name__ in READS:
                self.rounds[-1]["reads"] += 1
            elif function.__name__ == "to" and "cpu" in args[1:] and kwargs.get("non_blocking"):
                return result.clone()  # The host doesn't wait for this copy.
            else:
                self._place(result)
        return result

    def _place(self, values):
        with torch._C.DisableTorchFunction():
            for tensor in filter(torch.is_tensor, tree_leaves(values)):
                if tensor.numel():  # Holding it keeps its address from being used again.
                    self._storages[tensor.untyped_storage().data_ptr()] = tensor

    @contextmanager
    def _replaying(self):
        self.is_replaying = True
        yield
        self.is_replaying = False


class Launches(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self._device = device

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        device = self._device
        if not (operation.is_view or device.is_replaying) and device.holds((args, kwargs)):
            device.rounds[-1]["launches"] += 1
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "shape", [(None, True), (7, True), (3, False)], ids=["auto", "tree", "chain"]
)
@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.1}], ids=["plain", "penalty"])
def test_a_greedy_round_replays_two_graphs_and_waits_twice(shape, options):
    base, head = tiny.guessable_model(num_hidden_layers=4)
    device = Device()
    runtime, options = Runtime("torch", device.capture), options | {"max_new_tokens": 40}
    assert runtime.obstacle(base) is None
    with device, Launches(device):
        out = bases.generate(runtime, base, head, PROMPT, *shape, streamer=device, **options)
    assert torch.equal(out.sequences, base.generate(PROMPT, **options))
    rounds = device.rounds[2:-1]  # after those of the check and the prompt
    assert len(rounds) == out.stats.passes - 1 < 35
    assert max(counts["replays"] for counts in rounds) == 2
    assert all(counts["reads"] == counts["replays"] > 0 for counts in rounds)
    # A penalty takes seven more for each depth of the tree.
    allowed = 16 + 7 * 16 * ("repetition_penalty" in options)
    assert max(counts["launches"] for counts in rounds) <= allowed


def test_later_calls_capture_nothing():
    base, head = tiny.guessable_model()
    device = Device()
    runtime = Runtime(capture=device.capture)
    first = bases.generate(runtime, base, head, PROMPT, 3, False, False, max_new_tokens=40)
    captures = device.captures
    with torch.inference_mode():
        bases.generate(runtime, base, head, PROMPT, 3, False, False, max_new_tokens=40)
    again = bases.generate(runtime, base, head, PROMPT, 3, False, False, max_new_tokens=40)
    assert device.captures == captures <= 12
    assert (again.sequences.tolist(), again.stats) == (first.sequences.tolist(), first.stats)


@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True, "temperature": 0.3}], ids=["greedy", "sampled"]
)
@pytest.mark.parametrize("layers", [1, 2])
def test_a_beam_accepts_about_what_steps_on_demand_do(tmp_path, options, layers):
    base, head, _ = tiny.ernie_with_head(tmp_path, layers)
    head.set_draft_vocab(range(3, 7))
    options = options | padded([5, 12]) | {"max_new_tokens": 50, "lookup": False}
    options["suppress_tokens"] = [0, 1, 2, *range(7, tiny.VOCAB)]
    outs = []
    for runtime in (Runtime(), bases.graphed_runtime()):
        torch.manual_seed(0)
        outs.append(bases.generate(runtime, base, head, size=12, **options))
    assert torch.equal(outs[0].sequences, outs[1].sequences)
    assert outs[0].stats.tokens_per_pass > 1.5
    assert outs[1].stats.tokens_per_pass == pytest.approx(outs[0].stats.tokens_per_pass, rel=0.05)


@pytest.mark.slow
def test_a_pass_takes_six_launches_for_each_layer(launches):
    base, _ = tiny.guessable_model()
    runtime, marks = bases.graphed_runtime("triton"), []

    def mark(input_ids, scores):
        marks.append(len(launches))
        return torch.tensor([False])

    bases.generate(runtime, base, None, PROMPT, 0, max_new_tokens=3, stopping_criteria=[mark])
    assert marks[2] - marks[1] <= 6 * base.config.num_hidden_layers + 2


@pytest.mark.slow
def test_trees_on_the_triton_kernels(tmp_path, triton_device):
    base, head = tiny.guessable_model()
    head.save_pretrained(tmp_path)
    base, prompt = base.to(triton_device), PROMPT.to(triton_device)
    runtime = Runtime() if triton_device == "cuda" else bases.graphed_runtime("triton")
    head = mtp.load_head(base, tmp_path, "triton")
    out = bases.generate(runtime, base, head, prompt, 2, lookup=False, max_new_tokens=6)
    assert (out.stats.target, sum(out.stats.accepted) > 0) == ("fused", True)
    assert torch.equal(out.sequences, base.generate(prompt, max_new_tokens=6))


@pytest.mark.gpu
def test_a_real_device_is_waited_for_twice():
    base, head = (module.cuda() for module in tiny.guessable_model())
    options, counts = {"tree_size": 7, "max_new_tokens": 60}, []

    class Counter:
        def put(self, _):
            counts.append(len(caught))

        def end(self):
            pass

    for _ in range(3):  # Capturing synchronises.
        mtp.generate(base, head, PROMPT.cuda(), **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            mtp.generate(base, head, PROMPT.cuda(), streamer=Counter(), **options)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert torch.tensor(counts[2:]).diff().median() == 2
