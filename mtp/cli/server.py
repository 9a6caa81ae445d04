"""Running `transformers serve`, as it is, on a bundle of links to a model's files."""

import argparse
import gc
import json
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path

import torch
import transformers
from transformers.cli.serve import Serve

from mtp.bundle.served import hook
from mtp.checkpoint.finding import HOOK_FILE
from mtp.checkpoint.formats import read_json
from mtp.checkpoint.layout import Layout
from mtp.checkpoint.location import Repository
from mtp.checkpoint.reading import read_layout
from mtp.cli.base_model import chosen_device
from mtp.cli.head import suggest_training
from mtp.cli.models import load_narrow
from mtp.cli.options import drafting_options
from mtp.cli.whole_model import WholeModel, check_fit
from mtp.errors import first_line
from mtp.evaluate.text import printable
from mtp.files import write_text, writing
from mtp.head.folder import CONFIG_FILE
from mtp_kernels.backend import resolve_backend


def serve(arguments: argparse.Namespace, name: str) -> None:
    _check_address(arguments.host, arguments.port)
    device = chosen_device(arguments.device)
    model = WholeModel(arguments)
    if model.code_request and not arguments.trust_remote_code:
        raise ValueError(
            f"{arguments.model} has Python code of its own (auto_map in {model.code_request}), and "
            "the server would run it along with ours; read it, and then pass --trust-remote-code"
        )
    if (head := model.head()) is None:
        suggest_training(arguments)
    address = None if head is None else _address(head)
    dtype = arguments.dtype or (_cpu_dtype(arguments, model) if device.type == "cpu" else "auto")
    # A bad --backend fails now, and the CPU kernels compile now rather than in a request.
    resolve_backend(arguments.backend, torch.empty(0, device=device))

    with _ending_cleanly(), tempfile.TemporaryDirectory(prefix="mtp-serve-") as root:
        with writing(Path(root, name), "new folder") as folder:
            model.write(folder, dtype, as_links=True)
            _leave_class_to_auto(folder)
            if head is not None:
                check_fit(head, folder)
            text = hook(address, arguments.backend, drafting_options(arguments))
            write_text(folder / HOOK_FILE, text)
        gc.collect()
        host = f"[{arguments.host}]" if ":" in arguments.host else arguments.host
        notice = f"Loading the model {name!r}, to serve it at http://{host}:{arguments.port}/v1"
        print(printable(notice), file=sys.stderr)
        try:
            with chdir(root):
                Serve(
                    name,
                    device=arguments.device_map or str(device),
                    dtype=dtype,
                    quantization="bnb-4bit" if arguments.load_in_4bit else None,
                    trust_remote_code=True,
                    host=arguments.host,
                    port=arguments.port,
                )
        except RuntimeError as error:  # The model's process has logged its traceback.
            raise ValueError(f"can't serve {arguments.model}: {first_line(error)}") from error


def _check_address(host: str, port: int) -> None:
    """The server would find out only after loading the model."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise OSError(
            f"can't listen on {host}, port {port} ({error}); give another --host or --port"
        ) from error


def _cpu_dtype(arguments: argparse.Namespace, model: WholeModel) -> str:
    """As in the other commands, a CPU gives fp32's results: from 16-bit weights where it can."""
    narrow = None if model.is_adapter else load_narrow(arguments)
    return str(narrow[0].dtype).removeprefix("torch.") if narrow else "float32"


def _address(head: Layout) -> str:
    """Return where the model's process finds the head, having checked and fetched its tensors."""
    read_layout(head)
    checkpoint = head.checkpoint
    if isinstance(checkpoint.folder, Repository):
        return str(checkpoint.folder.path.absolute())
    return str(Path(checkpoint.source).expanduser().absolute())


def _leave_class_to_auto(folder: Path) -> None:
    """The server looks a named class up in transformers alone, which lacks a model's own."""
    config = read_json(folder / CONFIG_FILE)
    if not all(hasattr(transformers, name) for name in config.get("architectures") or ()):
        (folder / CONFIG_FILE).write_text(json.dumps(config | {"architectures": None}))


@contextmanager
def _ending_cleanly() -> Iterator[None]:
    """Once it has stopped, the server passes SIGTERM on, which would leave the folder behind."""
    before = {signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))}
    # So would a closed terminal. Under nohup, that signal stays ignored.
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
        before[signal.SIGHUP] = signal.SIG_DFL
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        gc.unfreeze()  # A signal skips the server's own call, and Triton would report leaks.
