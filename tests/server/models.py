"""Tiny models to serve, and what plain decoding makes of them."""

import base64
import io

import torch
from PIL import Image
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    CLIPImageProcessor,
    LlavaConfig,
    LlavaForConditionalGeneration,
    LlavaProcessor,
)

from mtp.train.start import new_head
from tests import tiny
from tests.server.client import HI

END = 2


def save_chat_model(folder, template=None, **generation):
    """Save a model that writes only printable ASCII, with a head that is often right."""
    base, head = tiny.guessable_model(max_position_embeddings=2048)
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = template or "{{ motto }}" + tokenizer.chat_template
    base.get_input_embeddings().weight.data[:, 0] = 4  # This column then acts as a bias.
    base.lm_head.weight.data[:, 0] = -8
    base.lm_head.weight.data[4:98, 0] = 0
    base.generation_config.update(eos_token_id=END, _from_model_config=False, **generation)
    base.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    head.config = new_head(base).config  # It names the base by its embeddings.
    head.save_pretrained(folder / "mtp_head")
    return folder


def save_image_model(folder):
    tokenizer = tiny.byte_tokenizer(chat=False)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    config = LlavaConfig(
        vision_config=vision | {"num_attention_heads": 2, "image_size": 8, "patch_size": 4},
        text_config=tiny.SHAPE | {"vocab_size": len(tokenizer), "initializer_range": 0.3},
        image_token_index=len(tokenizer) - 1,
    )
    torch.manual_seed(0)
    model = LlavaForConditionalGeneration(config).eval()
    model.lm_head.weight.data[:4] = model.lm_head.weight.data[98:] = 0
    processor = LlavaProcessor(
        CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8),
        tokenizer,
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template="{% for m in messages %}<turn>{% for part in m.content %}"
        "{{ part.text or '<image>' }}{% endfor %}{% endfor %}<turn>",
    )
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def image_url(colour):
    Image.new("RGB", (8, 8), colour).save(file := io.BytesIO(), "png")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


class Plain:
    """transformers alone, as the reference."""

    def __init__(self, folder):
        self.model = AutoModelForCausalLM.from_pretrained(folder)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)

    def ids(self, prompt=HI, **variables):
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt)
        options = {"add_generation_prompt": True} | variables
        return self.tokenizer.apply_chat_template(prompt, **options)["input_ids"]

    def say(self, prompt=HI, count=12, seed=0, variables=(), **options):
        ids = torch.tensor([self.ids(prompt, **dict(variables))])
        torch.manual_seed(seed)
        tokens = self.model.generate(ids, max_new_tokens=count, **options)[0, ids.shape[1] :]
        return self.tokenizer.decode(tokens, skip_special_tokens=True)
