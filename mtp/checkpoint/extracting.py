"""Turning the head inside a checkpoint into a head folder."""

import os
from pathlib import Path

from mtp.checkpoint.finding import find_head
from mtp.checkpoint.reading import read_layout
from mtp.files import writing
from mtp.head.config import HeadConfig
from mtp.head.folder import write_files


def extract_head(
    source: str | os.PathLike[str], out: Path, revision: str | None = None
) -> HeadConfig:
    """Write the head to `out`, which must be new or empty. The base is not loaded."""
    with writing(out, "new folder") as folder:
        head = read_layout(find_head(source, revision))
        write_files(folder, head.config, head.state, head.draft_vocab)
    return head.config
