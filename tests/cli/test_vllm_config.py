import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file

from mtp.cli.main import main
from mtp.vllm_plugin import speculative_config
from mtp.vllm_plugin.tuning import Measurements
from mtp.vllm_plugin.versions import check_version
from tests.tiny import REAL_MODEL, ernie_with_head, save_ernie, write_tensors


def test_a_head_folder_gives_a_config_that_works_from_any_directory(tmp_path, capsys, monkeypatch):
    _, head, _ = ernie_with_head(tmp_path / "base")
    head.save_pretrained(tmp_path / "head")
    monkeypatch.chdir(tmp_path)
    assert main(["vllm-config", "base", "--head", "head", "--num-draft-tokens", "2"]) == 0
    expected = {"method": "mtp", "model": str(tmp_path / "head"), "num_speculative_tokens": 2}
    assert json.loads(capsys.readouterr().out) == expected


def test_a_native_head_is_copied_out_once_and_again_when_it_changes(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path / "assets")
    tensors, name = save_ernie(base := tmp_path / "base"), "model.mtp_linear_proj.0.weight"

    def served():
        assert main(["vllm-config", str(base)]) == 0
        config = json.loads(capsys.readouterr().out)
        weights = Path(config.pop("model")) / "model.safetensors"
        assert config == {"method": "mtp", "num_speculative_tokens": 3}
        assert weights.is_relative_to(tmp_path / "assets")
        return weights.stat().st_ino, load_file(weights)[name]

    (file, first), (again, _) = served(), served()
    write_tensors(base, tensors | {name: -tensors[name]})
    assert file == again
    assert first.equal(tensors[name])
    assert served()[1].equal(-tensors[name])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ([], "mtp train"),
        (["--engine-args", "{}"], "add --tune"),
        (["--tune", "--temperature", "nan"], "from 0 to 2"),
    ],
)
def test_refusals_print_no_config(tmp_path, capsys, options, words):
    tensors = save_ernie(tmp_path)
    write_tensors(tmp_path, {k: v for k, v in tensors.items() if "mtp" not in k})
    assert main(["vllm-config", str(tmp_path), *options]) == 1
    printed = capsys.readouterr()
    assert printed.out == ""
    assert words in printed.err


@pytest.mark.parametrize(
    ("version", "is_cpu", "drafts", "further"),
    [
        ("0.35.0", False, None, []),
        ("0.32.0", False, None, ["use_local_argmax_reduction"]),
        ("0.35.0", True, 3, []),
        ("0.35.0", True, None, ["num_speculative_tokens_per_batch_size"]),
    ],
)
def test_only_a_cpu_gets_a_schedule_unasked(monkeypatch, version, is_cpu, drafts, further):
    platform = SimpleNamespace(is_cpu=lambda: is_cpu)
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=version, __spec__=True))
    monkeypatch.setitem(sys.modules, "vllm.platforms", SimpleNamespace(current_platform=platform))
    config = speculative_config(REAL_MODEL, num_draft_tokens=drafts)
    assert list(config) == ["method", "model", "num_speculative_tokens", *further]
    assert config["num_speculative_tokens"] == 3


@pytest.mark.parametrize("noise", [0.02, 0.3])
def test_tuning_keeps_the_users_settings_and_tells_of_noise(monkeypatch, capsys, noise):
    def measure(model, config, *_):
        assert config["draft_load_config"] == {"load_format": "auto"}
        return Measurements({1: [1.0, 1.1, 1.9]}, [1.0, 1.6, 1.8], noise)

    monkeypatch.setattr("mtp.vllm_plugin.tuning.measure", measure)
    more = {"speculative_config": {"draft_load_config": {"load_format": "auto"}}}
    assert main(["vllm-config", REAL_MODEL, "--tune", "--engine-args", json.dumps(more)]) == 0
    printed = capsys.readouterr()
    config = json.loads(printed.out)
    assert config["num_speculative_tokens_per_batch_size"] == [[1, 1, 1], [2, 2, 0]]
    assert "draft_load_config" in config
    assert ("partly chance" in printed.err) == (noise > 0.1)


def test_the_entry_points_module_imports_nothing_heavy():
    code = "import sys, mtp.vllm_plugin; print({'torch', 'transformers', 'vllm'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("version", ["0.9.2", "0.11.0", "0.31.1rc1"])
def test_an_old_vllm_is_refused_by_name(version):
    with pytest.raises(RuntimeError, match=f"vLLM {version} is not supported.*0.32 to 0.35"):
        check_version(version)


@pytest.mark.parametrize("version", ["0.36.0", "1.0.0", "dev", "0.1.dev123+gabcdef"])
def test_an_unknown_vllm_is_warned_of(version):
    with pytest.warns(UserWarning, match="is untested"):
        check_version(version)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("version", ["0.32.0+cpu", "0.35.2"])
def test_a_supported_vllm_passes(version):
    check_version(version)
