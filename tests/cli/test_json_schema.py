import json

import jsonschema
import pytest

from mtp.cli.main import main
from tests.grammars import PERSON


@pytest.mark.parametrize("is_file", [True, False])
def test_the_answer_fits_and_is_plain_decodings(guessable, tmp_path, capsys, is_file):
    (file := tmp_path / "person.json").write_text(json.dumps(PERSON), "utf-16")
    schema = str(file) if is_file else json.dumps(PERSON)
    words = ["--compare", "--json"] if is_file else ["--temperature", "1", "--seed", "0"]
    assert main(["generate", *guessable, "Hi", "--json-schema", schema, *words]) == 0
    out, err = capsys.readouterr()
    jsonschema.validate(json.loads(json.loads(out)["text"] if is_file else out), PERSON)
    assert "cut short" not in err


def test_a_cut_answer_warns(guessable, capsys):
    words = ["Hi", "--json-schema", json.dumps(PERSON), "--max-new-tokens", "3"]
    assert main(["generate", *guessable, *words]) == 0
    out, err = capsys.readouterr()
    assert out == '{"n\n'
    assert "cut short" in err


@pytest.mark.parametrize(
    ("schema", "cause"), [("absent.json", "can't be read"), ('{"not": {}}', "'not'"), ("{", "JSON")]
)
def test_a_bad_schema_is_named_before_the_model_loads(tmp_path, capsys, schema, cause):
    assert main(["generate", str(tmp_path), "Hi", "--json-schema", schema]) == 1
    assert cause in capsys.readouterr().err
