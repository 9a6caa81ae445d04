"""`mtp train`."""

import argparse
import math
import shlex
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from mtp.cli.options import Commands, add_base_options, at_least, base_option_words
from mtp.cli.starting import import_libraries

if TYPE_CHECKING:
    from mtp.model.spec import ModelSpec
    from mtp.train.run.report import Invocation
    from mtp.train.settings import Settings

TOKENS = 500_000
EPOCHS = 5
EPOCHS_WITH_MINUTES = 12  # for a corpus that ends before its time does, and would wear out
MAX_STATES_GB = 20.0
_SPARE_SHARE = 0.15  # of --minutes: a run that leaves more says why


def add_parser(commands: Commands) -> None:
    summary = "train an MTP head, on text that the model writes itself or on your own"
    parser = commands.add_parser("train", help=summary, description=summary)
    add_base_options(parser)
    add = parser.add_argument
    add(
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="the head's folder; the same command resumes a run in it",
    )
    add("--minutes", type=_amount, metavar="N", help="end within this time, with the best head")
    add(
        "--tokens",
        type=at_least(1000),
        metavar="N",
        help=f"the corpus's size (default: what --minutes and --data allow, or else {TOKENS})",
    )
    add(
        "--epochs",
        type=at_least(1),
        metavar="N",
        help=f"passes over it (default: {EPOCHS}, or as many as --minutes allow)",
    )
    add("--seed", type=at_least(0), default=0, metavar="N", help="default: 0")
    add(
        "--init",
        metavar="HEAD",
        help="continue from a head folder, or a model's own or shipped head",
    )
    add(
        "--data",
        action="append",
        default=[],
        metavar="SOURCE",
        help="prompts, conversations or text: a file, or a data set as NAME[:SUBSET][@SPLIT]; "
        "repeat it for more",
    )
    add("--server", metavar="URL", help="an OpenAI-compatible server of MODEL, to write the text")
    add("--server-model", metavar="NAME", help="MODEL's name there, if it serves several")
    add(
        "--max-states-gb",
        type=_amount,
        metavar="N",
        help="the disk for the model's hidden states; past it, they are computed in every epoch "
        f"(default: {MAX_STATES_GB:g})",
    )
    add("--dry-run", action="store_true", help="print the sizes from MODEL's config, and stop")
    parser.set_defaults(run=run)


def _amount(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number from 0, got {text!r}")


def run(arguments: argparse.Namespace) -> None:
    settings = _settings(arguments)  # First, so that the clock also counts importing torch.
    import_libraries(f"Loading {arguments.model}...")

    from mtp.data.sources import read_data
    from mtp.draft.loading import require_mtp_head

    if settings.init is not None:
        require_mtp_head(settings.init, None, "mtp train --init")
    for source in settings.data:  # A mistake shows before the base has loaded.
        if (first := next(read_data([source]), None)) and first.text:
            print(
                f"{source!r} is learnt as plain text. To have prompts answered, give them as "
                'JSON lines or CSV, under "prompt".',
                file=sys.stderr,
            )
    if arguments.dry_run:
        _print_estimate(arguments, settings)
        return
    try:
        _train(arguments, settings)
    except KeyboardInterrupt:
        raise KeyboardInterrupt("the same command resumes the run") from None


def _settings(arguments: argparse.Namespace) -> "Settings":
    from mtp.train.settings import Settings

    if arguments.server_model and not arguments.server:
        raise ValueError("--server-model needs --server; give the server's URL")
    is_timed, gigabytes = arguments.minutes is not None, arguments.max_states_gb
    return Settings(
        tokens=arguments.tokens or (None if is_timed or arguments.data else TOKENS),
        epochs=arguments.epochs or (EPOCHS_WITH_MINUTES if is_timed else EPOCHS),
        seed=arguments.seed,
        data=tuple(arguments.data),
        init=arguments.init,
        server=arguments.server,
        server_model=arguments.server_model,
        max_state_bytes=1e9 * (MAX_STATES_GB if gigabytes is None else gigabytes),
        deadline=time.monotonic() + 60 * arguments.minutes if is_timed else math.inf,
        fills_time=is_timed and arguments.epochs is None,
    )


def _train(arguments: argparse.Namespace, settings: "Settings") -> None:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from mtp.cli.models import prepare
    from mtp.evaluate.text import printable
    from mtp.generation.models import Models
    from mtp.target.runner import input_device
    from mtp.train.distributed import joined, own_device
    from mtp.train.run.folder import RunFolder
    from mtp.train.run.pipeline import train
    from mtp.train.run.report import figures

    out = arguments.out.expanduser()
    # The defaults depend on --minutes, which may come or go when a run resumes.
    begun = RunFolder(out).amounts_in_training()
    settings = replace(settings, **{n: v for n, v in begun.items() if vars(arguments)[n] is None})
    device = own_device(arguments.device, arguments.device_map)
    spec = replace(prepare(arguments), device=device)
    # A run keeps the precision that it began with.
    models = Models(spec, may_be_narrow=not RunFolder(out).has_fp32_base())
    base, tokenizer = models.ours, models.tokenizer
    invocation = _invocation(arguments, settings, spec)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with joined(input_device(base)) as world:
        console = Console(stderr=True, quiet=not world.is_main)
        with Progress(*columns, console=console, speed_estimate_period=300) as progress:
            outcome = train(base, tokenizer, out, settings, invocation, progress, world)
    if outcome is None:
        return
    if outcome.record is None:
        lines = [
            f"This run had finished, so {out} is left as it is. To train anew on its corpus, "
            f"delete {RunFolder(out).state}; the new head will replace this one."
        ]
    else:
        lines = [f"Saved the head in {out}."]
        lines += [f"{title}: {value}" for title, value in figures(outcome.record).items()]
        spare = (settings.deadline - time.monotonic()) / 60
        is_worn = outcome.record["epochs"] >= settings.epochs
        if settings.fills_time and is_worn and spare > max(0.25, _SPARE_SHARE * arguments.minutes):
            lines.append(
                f"It ended {spare:.1f} minutes early, as further epochs would wear this corpus "
                f"out. To use the time, give more {'--tokens' if settings.tokens else '--data'}."
            )
    lines.append(f"Try it, measure it and serve it:\n{invocation.uses(str(out))}")
    print(printable("\n".join(lines)))


def _invocation(
    arguments: argparse.Namespace, settings: "Settings", spec: "ModelSpec"
) -> "Invocation":
    from mtp.checkpoint.files import Checkpoint
    from mtp.model.loading import is_gguf
    from mtp.train.run.report import Invocation, without_folders

    words = ["mtp", "train", arguments.model, "--out", arguments.out.resolve().name]
    if arguments.minutes is not None:
        words += ["--minutes", f"{arguments.minutes:g}"]
    # The server's address is left out: this is published with the head.
    for name in ("tokens", "epochs", "seed", "init"):
        value = getattr(settings, name)
        # Giving the default's number would keep training from filling the time.
        is_left_to_time = settings.fills_time and (name, value) == ("epochs", EPOCHS_WITH_MINUTES)
        if value is not None and not is_left_to_time:
            words += [f"--{name}", str(value)]
    for source in settings.data:
        words += ["--data", source]
    options = base_option_words(arguments)
    command = shlex.join(map(without_folders, words + options))
    if is_gguf(spec):
        path = Path(spec.source).expanduser()
        address = str(path.absolute()) if path.exists() else spec.source
        return Invocation(command, address, options, suits_vllm=False)
    model = Checkpoint(spec.source, spec.revision)
    return Invocation(command, model.address, options, bool(model.adapter), not spec.quantize)


def _print_estimate(arguments: argparse.Namespace, settings: "Settings") -> None:
    from rich.filesize import decimal

    from mtp.cli.models import prepare, refuse_quantized
    from mtp.draft.loading import require_a_model
    from mtp.model.loading import load_skeleton
    from mtp.train.run.estimate import estimate
    from mtp.train.run.folder import RunFolder

    def size(count: float) -> str:
        return decimal(round(count))

    spec = prepare(arguments)
    remedy = "run it on the unquantised checkpoint, whose sizes differ only in the model's memory"
    refuse_quantized(spec, "--dry-run", remedy)
    require_a_model(spec)
    RunFolder(arguments.out.expanduser()).check_usable()
    needs = estimate(load_skeleton(spec), settings, arguments.load_in_4bit)
    bound = "about" if settings.tokens else "up to about"
    print(
        f"Head:         {needs.parameters:,} parameters, {size(needs.head_file)} on disk\n"
        f"Model:        {size(needs.base)} in memory\n"
        f"Peak memory:  about {size(needs.writing_memory)} to write the corpus (less where the "
        f"device has less), {size(needs.training_memory)} to train\n"
        f"Peak disk:    {bound} {size(needs.disk)}, of which {size(needs.states)} for hidden states"
    )
    if arguments.load_in_4bit and needs.experts:
        print(
            f"--load-in-4bit leaves this model's experts as they are: {size(needs.experts)}. "
            "If it doesn't fit, use --device-map auto, or a checkpoint that is stored quantised."
        )
