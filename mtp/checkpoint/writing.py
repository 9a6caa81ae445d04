"""Making a new folder that appears whole or not at all."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mtp.head.folder import CONFIG_FILE


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a folder to fill, which becomes `path` only if the filling succeeds."""
    if path.is_symlink() and not path.exists():
        raise FileExistsError(f"{path} is a link to nothing; remove it, or choose another folder")
    exists = path.exists()
    if exists and (not path.is_dir() or any(path.iterdir())):
        raise FileExistsError(f"{path} exists and isn't empty; remove it, or choose another folder")
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(".partial", ".mtp-", path if exists else path.parent))
    try:
        staged = scratch / "folder"
        staged.mkdir()  # Unlike `scratch`, it has the usual permissions.
        yield staged
        if not exists:
            staged.rename(path)
            return
        # An empty folder may be a mount point, which can't be replaced. Its config comes last.
        for file in sorted(staged.iterdir(), key=lambda file: file.name == CONFIG_FILE):
            file.rename(path / file.name)
    finally:
        shutil.rmtree(scratch)
