"""Writing a file or a folder that stays whole through a kill, a full disk or a second writer."""

import errno
import filecmp
import hashlib
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

Kind = Literal["file", "folder", "new folder"]

_PREFIX = ".mtp-"
# A folder is known by this file, so it arrives last.
_LAST = "config.json"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class WriteError(OSError):
    def __init__(self, path: Path, code: int) -> None:
        remedy = "make room and run the same command again" if code in _NO_ROOM else "try elsewhere"
        super().__init__(
            f"can't write {path} ({os.strerror(code)}); nothing saved is lost, so {remedy}"
        )


@contextmanager
def writing(path: Path, kind: Kind = "file") -> Iterator[Path]:
    """Yield a place to write to. What is there takes effect once it is complete and on the disk.

    For a "file" that is a path of the same name, and otherwise an empty folder. A "folder" keeps
    the files that are not written anew. A "new folder" must hold none, or else just what a killed
    writer had made and this one makes again. Writers of one path take turns, so a look at `path`
    from inside the block holds until its end.
    """
    target = _target(path, kind)
    # Staging inside a folder keeps to its disk, even if it is a mount point.
    home, name = (target.parent, target.name) if kind == "file" else (target, "")
    stem = _PREFIX + hashlib.sha256(os.fsencode(name)).hexdigest()[:12]
    staged, complete = home / f"{stem}.partial", home / f"{stem}.complete"
    is_writer_running = False
    try:
        with _made(home), _locked(home / f"{stem}.lock", path, waits=kind != "new folder"):
            shutil.rmtree(staged, ignore_errors=True)  # A killed writer's work is dropped,
            if was_killed := complete.exists():  # unless some of it is already in place.
                _move_in(complete, home)
            if kind == "new folder" and contents(home) and not was_killed:
                raise _taken(path)
            staged.mkdir()
            try:
                is_writer_running = True
                yield staged / name
                is_writer_running = False
                if kind == "new folder" and was_killed:
                    _require_same(staged, home, path)
                    return
                _finish(staged, home)
                staged.rename(complete)
            finally:
                shutil.rmtree(staged, ignore_errors=True)
            _move_in(complete, home)
    except Exception as error:
        # A writer also reads and computes, and those errors are its own.
        code = _lack_of_room(error) if is_writer_running else getattr(error, "errno", None)
        if code is None:
            raise
        raise WriteError(path, code) from error


def write_text(path: Path, text: str) -> None:
    with writing(path) as staged:
        staged.write_text(text, encoding="utf-8", errors="backslashreplace")


def contents(folder: Path) -> list[Path]:
    """List a folder, less what a running or a killed writer, or macOS's Finder, keeps there."""
    ignored = _PREFIX, ".DS_Store"
    return sorted(path for path in folder.iterdir() if not path.name.startswith(ignored))


def _target(path: Path, kind: Kind) -> Path:
    if kind != "file" and path.is_symlink() and not path.exists():
        raise FileExistsError(f"{path} is a link to nothing; remove it, or choose another folder")
    if path.exists() and not (path.is_file() if kind == "file" else path.is_dir()):
        if kind == "file":
            raise FileExistsError(f"{path} exists and isn't a regular file; choose another name")
        raise _taken(path)
    return Path(os.path.realpath(path))


def _taken(path: Path) -> FileExistsError:
    return FileExistsError(f"{path} exists and isn't empty; choose a new folder")


def _require_same(staged: Path, home: Path, path: Path) -> None:
    names = [str(file.relative_to(staged)) for file in staged.rglob("*") if file.is_file()]
    if filecmp.cmpfiles(staged, home, names, shallow=False)[0] != names:
        raise FileExistsError(
            f"{path} holds the work of another command, which was interrupted and is now "
            "complete; choose a new folder for this one"
        )


@contextmanager
def _made(folder: Path) -> Iterator[None]:
    """Make a folder, and take it back after a failure."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except BaseException:
        with suppress(OSError):  # Another writer has put something there.
            for path in missing:
                path.rmdir()
        raise


@contextmanager
def _locked(file: Path, path: Path, waits: bool) -> Iterator[None]:
    """The system frees a killed process's lock, so whatever a holder finds staged is abandoned."""
    lock = FileLock(file)
    try:
        lock.acquire(timeout=-1 if waits else 0)
    except Timeout:
        raise FileExistsError(
            f"another process is writing {path}; wait for it, or choose another folder"
        ) from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows can't unlink an open file; filelock does it on release.
            file.unlink()  # A rival that has it open notices, and locks a new one.
        lock.release()


def _finish(staged: Path, home: Path) -> None:
    """Sync the files, and give them the permissions that a plain `open` would have left."""
    usual = staged.stat().st_mode & 0o666  # safetensors makes files for their owner alone.
    for path in staged.rglob("*"):
        if path.is_file() and not path.is_symlink():
            old = home / path.relative_to(staged)
            with suppress(OSError):  # Some disks have no permissions.
                path.chmod(usual)
            _sync(path, os.O_RDWR)
            with suppress(OSError):
                path.chmod(stat.S_IMODE(old.stat().st_mode))


def _move_in(source: Path, folder: Path) -> None:
    for path in sorted(source.iterdir(), key=lambda path: path.name == _LAST):
        if path.is_dir() and (folder / path.name).is_dir():
            _move_in(path, folder / path.name)
        else:
            path.replace(folder / path.name)
    source.rmdir()
    with suppress(OSError):  # Windows and some network disks can't sync a folder.
        _sync(folder, os.O_RDONLY)


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _lack_of_room(error: BaseException | None) -> int | None:
    """safetensors tells of a full disk only in words, and torch in the error that it was handling.

    For that, torch must be given an open file and not a path.
    """
    while error is not None:
        for code in _NO_ROOM:
            if os.strerror(code) in str(error):
                return code
        error = error.__context__
    return None
