import sys

import pytest
import torch

from bench import round as benchmark
from bench.planted import planted_base, planted_head
from tests import bases

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
TINY = ["--shape", "tiny", "--device", "cpu", "--repeats", "1", "--no-compiled"]
TINY += ["--prompt-tokens", "8", "--max-new-tokens", "12"]
START, LENGTH = 8, 108


@pytest.mark.parametrize("acceptance", [0.0, 0.7, 1.0])
def test_the_head_is_right_as_often_as_planted(acceptance):
    base = planted_base("tiny", LENGTH, torch.bfloat16, "cpu")
    head = planted_head(base, START, LENGTH, acceptance)
    prompt, options = torch.arange(START)[None], {"max_new_tokens": LENGTH - START}
    out = bases.generate(bases.graphed_runtime(), base, head, prompt, 3, False, False, **options)
    assert out.sequences.tolist() == [list(range(LENGTH))]
    assert sum(out.stats.accepted) / sum(out.stats.drafted) == pytest.approx(acceptance, abs=0.06)
    assert out.stats.drafted_by_source["head"] == sum(out.stats.drafted)


def test_every_method_gets_a_line(capsys):
    pytest.importorskip("accelerate")
    benchmark.main(TINY)
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[-3:]]
    assert [(row[0], row[-1]) for row in rows] == [
        ("| Ours", "fused |"),
        ("| Eager transformers", "- |"),
        ("| Ours without drafts", "fused |"),
    ]
    assert [row[3] for row in rows[1:]] == ["1.00", "1.00"]


def test_quantised_weights_write_the_planted_text(capsys):
    benchmark.main([*TINY, "--quantize", "int4", "--dtype", "float32"])
    out = capsys.readouterr().out
    assert "random int4 weights" in out
    assert float(out.splitlines()[-3].split(" | ")[3]) > 1.3  # tokens per pass


def test_the_general_target_is_a_failure():
    pytest.importorskip("accelerate")
    with (
        torch.nn.modules.module.register_module_forward_hook(lambda *_: None),
        pytest.raises(SystemExit, match="the fused target didn't run"),
    ):
        benchmark.main(TINY)


def test_a_text_must_fit_the_vocabulary():
    with pytest.raises(SystemExit, match="room for 512 tokens"):
        benchmark.main([*TINY, "--prompt-tokens", "600"])


def test_a_mixture_of_experts_runs_fused_beside_compiled_transformers(capsys, monkeypatch):
    pytest.importorskip("accelerate")
    compiled = []
    monkeypatch.setattr(
        "torch.compile", lambda call, **_: lambda **k: compiled.append(1) or call(**k)
    )
    benchmark.main([word for word in TINY if word != "--no-compiled"] + ["--shape", "tiny-moe"])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[-4:]]
    assert [row[-1] for row in rows] == ["fused |", "- |", "fused |", "- |"]
    assert rows[-1][0] == "| Compiled transformers"
    assert compiled
