import shutil

import pytest
import torch

import mtp
from mtp.evaluate import compiled, methods
from mtp.evaluate.comparison import Comparison
from mtp.evaluate.names import MethodName
from mtp.evaluate.prompts import Batch
from tests import tiny

OPTIONS = {"max_new_tokens": 12, "do_sample": False}


def compare(base, *shapes, **options):
    plain = methods.with_transformers(MethodName("plain"), base)
    peer = compiled.with_compilation(MethodName("compiled"), base)
    comparison = Comparison([plain, peer], OPTIONS | options, 0)
    batches = [Batch("a", (1,), tiny.random_ids(*shape).tolist()) for shape in shapes]
    list(comparison.run(batches))
    return comparison


@pytest.fixture
def log(monkeypatch):
    """Compile with a back end that only notes what happens, as each call of `generate` does."""
    events, config = [], compiled.CompileConfig

    def backend(graph, _inputs, **_options):
        events.append("compile")
        return lambda *inputs: events.append("pass") or graph(*inputs)

    monkeypatch.setattr(compiled, "CompileConfig", lambda: config(backend=backend))
    yield events
    torch.compiler.reset()


def state(base):
    """Every attribute of every module, and what the dictionaries among them hold."""
    return [
        (name, list(value) if isinstance(value, dict) else id(value))
        for module in base.modules()
        for name, value in vars(module).items()
    ]


@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {}), ("mistral", {"sliding_window": 16})],
    ids=["llama", "a window that fills"],
)
def test_a_timed_trial_is_compiled_and_never_compiles(log, family, settings, monkeypatch):
    monkeypatch.setattr("time.perf_counter", lambda: log.count("pass") + 99 * log.count("compile"))
    base, _ = tiny.guessable_model(family, num_hidden_layers=1, **settings)
    before, plain = state(base), methods.with_transformers(MethodName("plain"), base)
    peer = compiled.with_compilation(MethodName("compiled"), base)
    for shape in [(1, 9), (1, 40), (2, 5)]:
        rows = tiny.random_ids(*shape).tolist()
        expected = plain.decode(rows, OPTIONS).texts
        trial = peer.decode(rows, OPTIONS)
        assert (trial.texts, trial.seconds) == (expected, 11)
    assert state(base) == before


def test_the_cache_fits_each_prompt_and_the_seed_holds(log, monkeypatch):
    sizes, cache = [], compiled.StaticCache
    monkeypatch.setattr(
        compiled,
        "StaticCache",
        lambda **given: sizes.append(given["max_cache_len"]) or cache(**given),
    )
    base, _ = tiny.guessable_model(num_hidden_layers=1)
    runs = compare(base, (1, 100), (1, 3), (1, 50), do_sample=True).runs
    assert sizes == [112, 16, 64]
    assert all(
        run["trials"]["compiled"]["texts"] == run["trials"]["plain"]["texts"] for run in runs
    )


def test_a_model_that_would_run_eagerly_is_skipped():
    base, _ = tiny.guessable_model(num_hidden_layers=1)
    base.hf_device_map = {"": "disk"}
    assert "doesn't compile this model" in compare(base, (1, 4)).skipped["compiled"]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_the_real_compiler():
    base, _ = tiny.guessable_model(num_hidden_layers=1)
    before = state(base)
    (run,) = compare(base, (1, 4)).runs
    assert run["trials"]["compiled"]["texts"] == run["trials"]["plain"]["texts"]
    assert state(base) == before
    assert mtp.generate(base, None, tiny.random_ids(1, 4), max_new_tokens=2).stats.target == "fused"
