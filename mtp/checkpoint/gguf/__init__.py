"""Reading GGUF files: their settings and tensors, in the terms of transformers."""
