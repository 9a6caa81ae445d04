import json
import subprocess
import sys
from pathlib import Path

from tests.vllm_plugin.engine import SMALL, cpu_build_only


@cpu_build_only
def test_all_four_methods_on_a_native_checkpoint(ernie, tmp_path):
    options = ["--concurrency", "1", "8", "--requests", "2", "--max-new-tokens", "24"]
    options += ["--rounds", "2", "--num-draft-tokens", "3"]
    options += ["--engine-args", json.dumps(SMALL), "--json", str(tmp_path / "figures.json")]
    script = Path(__file__).parents[2] / "bench" / "serving.py"
    printed = subprocess.check_output([sys.executable, script, ernie.base, *options], text=True)
    rows = json.loads((tmp_path / "figures.json").read_text())
    methods = ["plain", "ngram", "built-in", "ours"]
    assert [(row["concurrency"], row["method"]) for row in rows] == [
        (concurrency, method) for concurrency in (1, 8) for method in methods
    ]
    assert all(row["same_text"] == row["requests"] for row in rows)
    assert all(row["ratio_spread"][0] <= row["ratio"] <= row["ratio_spread"][1] for row in rows)
    for plain, _, built_in, ours in (rows[:4], rows[4:]):
        assert plain["ratio"] == plain["tokens_per_pass"] == 1
        assert ours["tokens_per_pass"] > built_in["tokens_per_pass"] > 1
        assert 1 > ours["accepted_by_position"][0] > ours["accepted_by_position"][2] > 0
        assert ours["draft_ms_per_step"] > plain["draft_ms_per_step"] == 0
    assert "| 8 | ours |" in printed
