"""The head folder that vLLM is given. With a model's checkpoint, it would run its built-in head."""

import hashlib
import os
from pathlib import Path

from huggingface_hub import cached_assets_path

from mtp.checkpoint.layout import Layout
from mtp.checkpoint.reading import read_layout
from mtp.checkpoint.settings import folder_config
from mtp.head.folder import CONFIG_FILE, write_folder


def head_folder(layout: Layout, source: str | os.PathLike[str]) -> str:
    """Return the path or hub id of a head that was found in `source`, as a head folder.

    A head that is inside a checkpoint is copied out once, to the hub's cache of assets.
    """
    if folder_config(layout.checkpoint) is not None and not Path(source).expanduser().is_file():
        return layout.checkpoint.address
    folder = cached_assets_path("fused-mtp", "heads", _identity(layout)).absolute()
    if not (folder / CONFIG_FILE).exists():  # That is written last.
        head = read_layout(layout)
        write_folder(folder, head.config, head.state, head.draft_vocab)
    return str(folder)


def _identity(layout: Layout) -> str:
    """Return a name that changes when the head's files do, or the way in which they are read."""
    names = {layout.files[piece.name] for pieces in layout.pieces.values() for piece in pieces}
    paths = [layout.checkpoint.folder.fetch(name).resolve() for name in sorted(names)]
    files = [(str(path), path.stat().st_size, path.stat().st_ctime_ns) for path in paths]
    return hashlib.sha256(repr((layout.config, files)).encode()).hexdigest()[:16]
