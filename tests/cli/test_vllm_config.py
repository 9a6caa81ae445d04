import json
import subprocess
import sys

import pytest

from mtp.cli.main import main
from mtp.vllm_plugin.versions import check_version
from tests.tiny import ernie_with_head


def test_a_head_folder_gives_a_config_that_works_from_any_directory(tmp_path, capsys, monkeypatch):
    _, head, _ = ernie_with_head(tmp_path / "base")
    head.save_pretrained(tmp_path / "head")
    monkeypatch.chdir(tmp_path)
    assert main(["vllm-config", "base", "--head", "head", "--num-draft-tokens", "2"]) == 0
    expected = {"method": "mtp", "model": str(tmp_path / "head"), "num_speculative_tokens": 2}
    assert json.loads(capsys.readouterr().out) == expected


@pytest.mark.parametrize("head", [None, "base", "head/model.safetensors"])
def test_anything_but_a_head_folder_points_to_extract(tmp_path, capsys, head):
    ernie_with_head(tmp_path / "base")[1].save_pretrained(tmp_path / "head")
    options = ["--head", str(tmp_path / head)] if head else []
    assert main(["vllm-config", str(tmp_path / "base"), *options]) == 1
    printed = capsys.readouterr()
    assert printed.out == ""
    assert "mtp extract" in printed.err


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
