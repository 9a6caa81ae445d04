from mtp.data.files import read_texts

__all__ = ["read_texts"]
