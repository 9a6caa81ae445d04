import json

import torch

from bench import scaling
from mtp.train.start import new_head
from tests import tiny


def test_each_head_is_scored_under_its_own_size(tmp_path, capsys):
    base, good = tiny.guessable_model()
    base.save_pretrained(tmp_path / "model")
    tiny.byte_tokenizer().save_pretrained(tmp_path / "model")
    good.save_pretrained(tmp_path / "good")
    torch.manual_seed(0)
    new_head(base).save_pretrained(tmp_path / "random")
    prompts = [{"prompt": text, "category": text[0]} for text in ("a b", "a cd", "why?")]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, prompts)))
    words = ["--head", 9000, tmp_path / "good", "--head", 10, tmp_path / "random", "--device=cpu"]
    words += ["--prompts", tmp_path / "p.jsonl", "--plot", tmp_path / "plot.png"]
    scaling.main(list(map(str, [tmp_path / "model", *words])))
    sizes, *rows = map(str.split, capsys.readouterr().out.splitlines())
    assert (sizes, [row[0] for row in rows]) == (["10", "9,000"], ["a", "w", "all"])
    assert all(float(few) < 1.1 < float(many) for _, few, many in rows)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
