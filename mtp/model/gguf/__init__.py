"""Reading GGUF files as transformers models whose weights stay quantised."""

from mtp.checkpoint.gguf.source import GgufSource, find_gguf
from mtp.model.gguf.loading import gguf_tokenizer, load_gguf

__all__ = ["GgufSource", "find_gguf", "gguf_tokenizer", "load_gguf"]
