"""The reason for the general target says what the user did, and what to do."""

import pytest
import torch
from transformers import BitsAndBytesConfig

import mtp
from tests import tiny


def lora(folder):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(tiny.load_base(folder), config)


def bitsandbytes(folder):
    pytest.importorskip("bitsandbytes")
    config = BitsAndBytesConfig(load_in_4bit=True)
    return tiny.load_base(folder, quantization_config=config, device_map="cpu")


def offloaded(folder):
    pytest.importorskip("accelerate")
    places = {"model": "cpu", "lm_head": "disk"}
    return tiny.load_base(folder, device_map=places, offload_folder=folder / "offload")


def compiled_forward(folder):
    base = tiny.load_base(folder)
    base.forward = torch.compile(base.forward, backend="eager")
    return base


def compiled_layer(folder):
    base = tiny.load_base(folder)
    base.model.layers[0] = torch.compile(base.model.layers[0], backend="eager")
    return base


def hooked(folder):
    base = tiny.load_base(folder)
    base.model.norm.register_forward_hook(lambda *_: None)
    return base


def unknown(_):
    return tiny.guessable_model("gpt2")[0]


@pytest.mark.parametrize(
    ("make", "cause", "remedy"),
    [
        (lora, "LoRA", "merge_and_unload()"),
        (bitsandbytes, "quantised by bitsandbytes", "--quantize"),
        (offloaded, "device map", "one device"),
        (compiled_forward, "torch.compile", "leave that out"),
        (compiled_layer, "torch.compile", "leave that out"),
        (hooked, f"model.norm has a hook from {__name__}", "remove it"),
        (unknown, "architecture GPT2LMHeadModel", "Llama, Mistral"),
    ],
)
def test_the_cause_and_the_remedy(tmp_path, make, cause, remedy):
    tiny.guessable_model(**tiny.QUANTISABLE)[0].save_pretrained(tmp_path)
    stats = mtp.generate(make(tmp_path), None, tiny.random_ids(1, 4), max_new_tokens=3).stats
    said, _, advised = stats.target_reason.partition("; ")
    assert (stats.target, cause in said, remedy in advised) == ("general", True, True), said
