import json
import re
import sys
from pathlib import Path

import psutil
import pytest
import torch

from bench import llama_cpp
from tests import tiny

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the mock is a shell script")
PROCESSOR = ("avx", "avx2", "fma3", "f16c", "avx_vnni", "avx512_f", "avx512_vnni")
NATIVE = "SSE3 AVX AVX2 FMA F16C AVX512 AVX512_VNNI OPENMP"


@pytest.fixture
def bench(tmp_path, monkeypatch):
    server, mock = tmp_path / "llama-server", Path(__file__).with_name("mock_llama_server.py")
    server.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{mock}" "$@"\n')
    server.chmod(0o755)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(PROCESSOR, True))
    monkeypatch.chdir(tmp_path)

    def run(*words, features=NATIVE):
        monkeypatch.setenv("MOCK_FEATURES", features)
        sizes = ["--sample", "2", "--max-new-tokens", "4", "--json", "out.json"]
        llama_cpp.main([*words, *sizes, "--llama-bin", str(tmp_path)])
        return json.loads(Path("out.json").read_text())

    return run


@pytest.fixture
def model(tmp_path):
    base, head = tiny.guessable_model()
    base.bfloat16().save_pretrained(tmp_path / "model")
    tiny.byte_tokenizer().save_pretrained(tmp_path / "model")
    head.save_pretrained(tmp_path / "head")
    return [str(tmp_path / "model"), "--head", str(tmp_path / "head")]


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ("SSE3 OPENMP", "without AVX, AVX2, FMA, F16C, AVX_VNNI, AVX512, AVX512_VNNI, which"),
        ("AVX AVX2 FMA F16C AVX_VNNI", "without AVX512, AVX512_VNNI, which"),
        ("", "doesn't report its features .it said: failed to load"),
    ],
)
def test_a_build_for_another_processor_is_refused_before_the_model_loads(bench, features, message):
    with pytest.raises(ValueError, match=f"{message}.*-DGGML_NATIVE=ON"):
        bench("./no/such/model", "--gguf-dir", "files", features=features)


def test_every_type_with_and_without_drafts(bench, model, capsys):
    gguf = pytest.importorskip("gguf")
    children = set(psutil.Process().children())
    report = bench(*model, "--gguf-dir", "files", "--plot", "out.svg")
    for label in ("fused-mtp, fp32 weights", "llama.cpp, Q8_0"):
        assert label in Path("out.svg").read_text()
    assert set(psutil.Process().children()) <= children
    sixteen, eight, *wide = report["overall"]["against_peers"]
    assert [ratio["method"] for ratio in wide] == 2 * ["ours/float32"]
    settings = ["", "+ngram", "+no-fa", "+no-fa-ngram"]
    names = [f"llama.cpp/{kind}{setting}" for kind in ("BF16", "F16") for setting in settings]
    assert (sixteen["method"], sixteen["among"]) == ("ours", names)
    assert eight["among"] == [f"llama.cpp/Q8_0{setting}" for setting in settings]
    assert eight["after_first_token"]["peer"] in eight["among"][1::2]
    figures = report["overall"]["methods"]
    assert [figures[name]["tokens_per_pass"] for name in names] == 4 * [1, 2]
    assert (
        figures["ours"]["differing_prompts"] == figures["ours/float32"]["differing_prompts"] == []
    )
    assert len(figures["llama.cpp/Q8_0"]["differing_prompts"]) == 2
    out = capsys.readouterr().out
    assert "the best of 8 settings. After the first token: " in out
    assert re.search(r"llama.cpp/Q8_0\+ngram .* 0/2", out)

    weight = tiny.load_base(model[0]).model.layers[0].mlp.down_proj.weight
    for kind, error in [("BF16", 0), ("F16", 1e-6), ("Q8_0", 2e-3)]:
        (file,) = Path("files").glob(f"model-*-{kind}.gguf")
        tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
        stored, norm = tensors["blk.0.ffn_down.weight"], tensors["output_norm.weight"]
        assert (stored.tensor_type.name, norm.tensor_type.name) == (kind, "F32")
        values = torch.tensor(gguf.dequantize(stored.data, stored.tensor_type))
        torch.testing.assert_close(values, weight, atol=error, rtol=0)


def test_one_given_file_and_other_settings(bench, model):
    Path("mine.gguf").touch()
    settings = [
        f"--setting={text}" for text in ("ngram=", "no-fa=", "no-fa-ngram=", "small=-ub 64")
    ]
    report = bench(*model, "--gguf", "mine.gguf", *settings, "--server-args=-fa off")
    assert report["overall"]["against_peers"][0]["among"] == ["llama.cpp", "llama.cpp/small"]
    recorded = report["environment"]["versions"]["llama.cpp/small"]
    assert recorded.endswith("--cache-type-v f32 -fa off -ub 64")
    assert Path("mine.gguf").read_bytes() == b""
