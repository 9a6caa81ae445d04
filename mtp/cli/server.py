"""Running `transformers serve`, as it is, on a bundle of links to a model's files."""

import argparse
import gc
import json
import os
import signal
import socket
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path

import torch
import transformers
from transformers.cli.serve import Serve

from mtp.bundle.served import hook
from mtp.bundle.whole_model import WholeModel, check_fit
from mtp.checkpoint.finding import HOOK_FILE
from mtp.checkpoint.formats import read_json
from mtp.checkpoint.layout import Layout
from mtp.checkpoint.location import Repository
from mtp.checkpoint.packed import is_compressed_tensors
from mtp.checkpoint.reading import read_layout
from mtp.cli.head import suggest_training
from mtp.cli.models import prepare, refuse_quantized
from mtp.cli.options import NO_HEAD, drafting_options
from mtp.errors import first_line
from mtp.evaluate.text import printable
from mtp.files import write_text, writing
from mtp.generation.narrow import load_narrow
from mtp.head.folder import CONFIG_FILE
from mtp.model.placement import chosen_device
from mtp.model.spec import ModelSpec
from mtp_kernels.backend import resolve_backend

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


def serve(arguments: argparse.Namespace, name: str) -> None:
    spec = prepare(arguments)
    remedy = "serve the unquantised checkpoint, or use `mtp chat`, or mtp.load in Python"
    refuse_quantized(spec, "mtp serve", remedy)
    _check_address(arguments.host, arguments.port)
    if arguments.threads:  # For the model's process.
        os.environ.update(dict.fromkeys(_THREAD_VARIABLES, str(arguments.threads)))
    device = chosen_device(arguments.device)
    model = WholeModel(spec)
    if model.code_request and not arguments.trust_remote_code:
        raise ValueError(
            f"{arguments.model} has Python code of its own (auto_map in {model.code_request}), and "
            "the server would run it along with ours; read it, and then pass --trust-remote-code"
        )
    if is_compressed_tensors(model.base.config):
        warnings.warn(
            "The server loads a compressed-tensors checkpoint through transformers, which is "
            "slower and takes more memory than in the other commands.",
            stacklevel=1,
        )
    head = None if arguments.head == NO_HEAD else model.head(arguments.head)
    if head is None:
        suggest_training(arguments)
    address = None if head is None else _address(head)
    dtype = arguments.dtype or (_cpu_dtype(spec, model) if device.type == "cpu" else "auto")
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


def _cpu_dtype(spec: ModelSpec, model: WholeModel) -> str:
    """As in the other commands, a CPU gives fp32's results: from 16-bit weights where it can."""
    narrow = None if model.is_adapter else load_narrow(spec)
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
