import os
import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from mtp.files import contents, write_text, writing

KILLED_WRITER = """
import os, pathlib, sys
from mtp.files import writing

folder, kind, moves = pathlib.Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
def die_before_a_move(event, arguments):
    global moves
    if event == "os.rename" and (moves := moves - 1) < 0:
        os.kill(os.getpid(), 9)
sys.addaudithook(die_before_a_move)
with writing(folder, kind) as staged:
    for name in ("config.json", "weights"):
        (staged / name).write_text("killed")
"""


def kill_writer(folder, kind, moves):
    command = [sys.executable, "-c", KILLED_WRITER, folder, kind, str(moves)]
    assert subprocess.run(command, cwd=Path(__file__).parents[1]).returncode == -signal.SIGKILL


def texts(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def fill(folder, kind, text):
    with writing(folder, kind) as staged:
        for name in ("config.json", "weights"):
            (staged / name).write_text(text)


@contextmanager
def disk_with_room_for(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_killed_writer_does_not_block_the_retry(tmp_path):
    kill_writer(tmp_path, "new folder", moves=0)
    assert any(tmp_path.iterdir())
    assert not contents(tmp_path)
    fill(tmp_path, "new folder", "retry")
    assert texts(tmp_path) == {"config.json": "retry", "weights": "retry"}


def test_the_next_writer_finishes_a_folder_that_was_half_moved(tmp_path):
    kill_writer(tmp_path, "new folder", moves=2)
    assert contents(tmp_path) == [tmp_path / "weights"]  # Without its config, nobody loads it.
    with pytest.raises(FileExistsError, match="is now complete; choose a new folder"):
        fill(tmp_path, "new folder", "others")
    assert texts(tmp_path) == {"config.json": "killed", "weights": "killed"}


@pytest.mark.parametrize("moves", [1, 2])
def test_a_rerun_that_completes_a_folder_succeeds(tmp_path, moves):
    kill_writer(tmp_path, "new folder", moves)
    fill(tmp_path, "new folder", "killed")
    assert texts(tmp_path) == {"config.json": "killed", "weights": "killed"}
    with pytest.raises(FileExistsError, match=r"isn't empty; choose a new folder$"):
        fill(tmp_path, "new folder", "killed")


def test_rivals_take_turns(tmp_path):
    def count(_):
        with writing(tmp_path, "folder") as staged:
            seen = int((tmp_path / "weights").read_text())
            threading.Event().wait(0.002)
            for name in ("config.json", "weights"):
                (staged / name).write_text(str(seen + 1))

    fill(tmp_path, "folder", "0")
    (tmp_path / "notes").write_text("mine")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count, range(24)))
    assert texts(tmp_path) == {"config.json": "24", "weights": "24", "notes": "mine"}


def test_a_rival_for_a_new_folder_is_refused_at_once(tmp_path):
    with writing(tmp_path, "new folder") as staged, ThreadPoolExecutor(1) as pool:
        (staged / "weights").write_text("first")
        with pytest.raises(FileExistsError, match="another process is writing"):
            pool.submit(fill, tmp_path, "new folder", "second").result()
    assert texts(tmp_path) == {"weights": "first"}


def pickle_to(path):
    with path.open("wb") as file:
        torch.save(torch.zeros(2**19), file)


@pytest.mark.parametrize(
    "write",
    [
        lambda path: path.write_bytes(bytes(2**21)),
        lambda path: write_text(path, "x" * 2**21),
        lambda path: save_file({"x": torch.zeros(2**19)}, path),
        pickle_to,
    ],
)
def test_a_full_disk_keeps_the_old_file_and_is_named(tmp_path, write):
    write_text(path := tmp_path / "old", "old")
    with (
        pytest.raises(OSError, match=f"can't write {path} .*make room"),
        disk_with_room_for(2**20),
        writing(path) as staged,
    ):
        write(staged)
    assert texts(tmp_path) == {"old": "old"}


def test_a_writers_own_error_is_passed_on_and_leaves_nothing(tmp_path):
    with pytest.raises(FileNotFoundError), writing(tmp_path / "a" / "b", "new folder"):
        (tmp_path / "absent").read_text()
    assert not any(tmp_path.iterdir())


def test_permissions_are_the_usual_ones_or_the_old_files(tmp_path):
    (tmp_path / "usual").touch()
    (tmp_path / "private").touch(0o600)
    with writing(tmp_path, "folder") as staged:
        save_file({"x": torch.zeros(1)}, staged / "new")
        (staged / "private").touch()
    assert (tmp_path / "new").stat().st_mode == (tmp_path / "usual").stat().st_mode
    assert (tmp_path / "private").stat().st_mode & 0o777 == 0o600


def test_a_named_link_is_followed_but_a_folders_links_are_not(tmp_path):
    """In the hub's cache, a folder's files are links to blobs that others share."""
    (folder := tmp_path / "folder").mkdir()
    (folder / "weights").symlink_to(blob := tmp_path / ("b" * 255))
    write_text(folder / "weights", "named")
    fill(folder, "folder", "in a folder")
    assert (blob.read_text(), (folder / "weights").read_text()) == ("named", "in a folder")


def test_only_a_regular_file_is_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(FileExistsError, match="isn't a regular file"):
        write_text(tmp_path / "pipe", "text")
    with pytest.raises(OSError, match=r"can't write .*pipe/a/b"):
        write_text(tmp_path / "pipe" / "a" / "b", "text")
