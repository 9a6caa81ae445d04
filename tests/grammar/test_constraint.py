import gc
import json
import random
import re
import weakref

import jsonschema
import pytest
import torch
from transformers import ByT5Tokenizer

import mtp
from mtp.limits import MAX_GRAMMAR_CHARACTERS, MAX_SCHEMA_DEPTH
from tests.grammars import PERSON, drawn, merging_tokenizer, takes

TREE = {
    "$defs": {"leaf": {"enum": [1, "é"], "description": "Ignored.", "x-order": 1}},
    "anyOf": [{"$ref": "#/$defs/leaf"}, {"type": "array", "items": {"$ref": "#"}, "maxItems": 1}],
}


def needing(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def chain(length):
    links = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"const": 1}}}


@pytest.fixture(scope="module")
def tokenizer():
    return merging_tokenizer(added=["<think>"])


@pytest.mark.parametrize("schema", [PERSON, TREE, chain(MAX_SCHEMA_DEPTH - 4)])
def test_any_text_fits_the_schema_in_one_spelling(tokenizer, schema):
    grammar = mtp.Grammar(tokenizer, json_schema=json.dumps(schema))
    for seed in range(20):
        text = tokenizer.decode(drawn(grammar, tokenizer, seed))
        value = json.loads(text)
        if "$ref" not in schema:  # The chain is too long for jsonschema's recursion.
            jsonschema.validate(value, schema)
        assert "\\" in text or text == json.dumps(value, ensure_ascii=False)


@pytest.mark.parametrize(
    "regex", [r"(red|green)-\d{2,4}", r"\w\s/é", "a</s>b<think>c", "cafe\u0301 name", ""]
)
def test_any_text_matches_the_regex(tokenizer, regex):
    grammar = mtp.Grammar(tokenizer, regex=regex)
    for seed in range(10):
        assert re.fullmatch(regex, tokenizer.decode(drawn(grammar, tokenizer, seed)), re.ASCII)


def test_jumping_between_branches_gives_what_a_fresh_matcher_does(tokenizer):
    grammar, draw = mtp.Grammar(tokenizer, PERSON), random.Random(0)
    texts = [[*drawn(grammar, tokenizer, seed), 2] for seed in range(6)]
    size = len(tokenizer) + 9
    jumping, scores, forced = grammar.constraint(), torch.ones(size), []
    for _ in range(400):
        text = draw.choice(texts)
        tokens = text[: draw.randrange(len(text) + 1)] + [draw.randrange(size)] * draw.randrange(2)
        is_allowed = grammar.constraint().mask(tokens, scores) == 1
        assert jumping.mask(tokens, scores).isfinite().equal(is_allowed)
        assert jumping.allowed(tokens, range(size)) == is_allowed.tolist()
        left = is_allowed.nonzero().flatten().tolist()
        assert max(left) < len(tokenizer)
        forced.append(jumping.forced(tokens))
        assert forced[-1] == (left[0] if len(left) == 1 else None)
    assert len(set(forced)) > 3
    assert scores.eq(1).all()


def test_only_end_tokens_follow_a_complete_text(tokenizer):
    constraint = mtp.Grammar(tokenizer, regex="ab?", end_token_ids=[3, 1]).constraint()
    a, b = tokenizer.convert_tokens_to_ids(["a", "b"])
    for tokens, left in [([], [a]), ([a], [1, 3, b]), ([a, b], [1, 3]), ([a, 3], [1, 3])]:
        assert constraint.mask(tokens, torch.ones(200)).isfinite().nonzero()[:, 0].tolist() == left


def test_the_vocabulary_follows_the_tokenizer_and_goes_with_it():
    tokenizer = merging_tokenizer()
    assert takes(mtp.Grammar(tokenizer, regex="[a-z]+"), tokenizer, "zebra")
    tokenizer.add_tokens(["zebra"])
    grammar = mtp.Grammar(tokenizer, regex="[a-z]+")
    assert takes(grammar, tokenizer, "zebra")
    reference = weakref.ref(tokenizer)
    del tokenizer
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (False, "Unsatisfiable"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, r"minimum \(3\) is greater"),
        (needing(a={"enum": []}), "required property 'a'"),
        (needing(a={"maxlength": 3}), "'maxlength' at #/properties/a"),
        ({"items": {"uniqueItems": True}}, "'uniqueItems' at #/items"),
        ({"x-guidance": {"lenient": True}}, "x-guidance"),
        ({"type": "string", "format": "colour"}, "colour"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"$ref": "other.json"}, "nothing is fetched"),
        ({"$ref": "#/$defs/absent"}, "no schema at #/.defs/absent"),
        ({"$ref": "#/const", "const": {"not": {}}}, "no schema at #/const"),
        (needing(a={"$ref": "#"}), "no finite value"),
        ({"type": "array", "items": {"$ref": "#"}, "minItems": 1}, "no finite value"),
        (chain(MAX_SCHEMA_DEPTH), f"over {MAX_SCHEMA_DEPTH} levels"),
        ({"const": "a" * MAX_GRAMMAR_CHARACTERS}, "which is the limit"),
        ('{"items":' * 5000 + "{}" + "}" * 5000, "nested too deeply"),
        ("{'type': 'string'}", "not JSON"),
        ({"properties": []}, "array at #/properties"),
        ([], "array at #;"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refused_schemas(tokenizer, schema, cause):
    with pytest.raises(ValueError, match=cause) as error:
        mtp.Grammar(tokenizer, json_schema=schema)
    assert "%json" not in str(error.value)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "either json_schema or regex"),
        ({"regex": "a", "json_schema": {}}, "either json_schema or regex"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "(?=a)a"}, "look-around"),
        ({"regex": r"[^\s\S]"}, "no text matches"),
        ({"regex": "a\\"}, "lone backslash"),
        ({"regex": "a", "end_token_ids": [999]}, "end tokens"),
    ],
)
def test_refused_arguments(tokenizer, options, cause):
    with pytest.raises(ValueError, match=cause):
        mtp.Grammar(tokenizer, **options)


def test_a_tokenizer_written_in_python_is_refused():
    with pytest.raises(ValueError, match="needs a fast one"):
        mtp.Grammar(ByT5Tokenizer(), regex="a")


def test_a_grammar_that_proves_too_large_raises_and_does_not_end_the_text(tokenizer):
    schema = {"type": "object", "properties": {f"p{i}": {} for i in range(700)}}
    with pytest.raises(ValueError, match="can't be followed"):
        drawn(mtp.Grammar(tokenizer, schema), tokenizer, 0)
