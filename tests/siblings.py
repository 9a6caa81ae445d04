"""A tiny model, and a smaller one that often guesses its tokens."""

import copy

from tests import tiny


def siblings():
    large = tiny.guessable_model()[0]
    small = copy.deepcopy(large)
    del small.model.layers[1:]
    small.config.num_hidden_layers = 1
    return large, small


def save(model, folder, tokenizer=None):
    model.save_pretrained(folder)
    (tokenizer or tiny.byte_tokenizer()).save_pretrained(folder)
    return folder
