"""`mtp bundle`."""

import argparse
import shlex
import warnings

from mtp.cli.options import (
    DTYPES,
    NO_HEAD,
    Commands,
    add_head_option,
    add_model_options,
    add_out_option,
    refuse_quantize_option,
)
from mtp.cli.starting import import_libraries


def add_parser(commands: Commands) -> None:
    summary = "write a model and its head as one folder, to hand to others"
    parser = commands.add_parser("bundle", help=summary, description=summary)
    add_model_options(parser, "a causal language model or a PEFT adapter: hub id or folder")
    refuse_quantize_option(parser)
    add_head_option(parser)
    add_out_option(parser)
    parser.add_argument(
        "--dtype",
        choices=DTYPES,
        help="what a merged model is stored in (default: its base's type)",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    import_libraries(f"Loading {arguments.model}...")

    from mtp.bundle.card import bundle_card, has_licence
    from mtp.bundle.carrying import write_with
    from mtp.bundle.whole_model import WholeModel
    from mtp.cli.head import OTHER_KINDS, how_to_train
    from mtp.cli.models import prepare, refuse_quantized
    from mtp.files import write_text, writing
    from mtp.head.sharing import CARD_FILE

    if arguments.head == NO_HEAD:
        raise ValueError(f"a bundle is a model with its head; leave out --head {NO_HEAD}")
    spec = prepare(arguments)
    refuse_quantized(spec, "mtp bundle", "give the original checkpoint, or share the head's folder")
    with writing(arguments.out, "new folder") as folder:
        model = WholeModel(spec)
        if arguments.dtype and not model.is_adapter:
            raise ValueError("--dtype is for an adapter, and a whole model is copied; leave it out")
        if (drafter := model.head(arguments.head)) is None:
            arguments.dtype = None  # It is the stored type here, and not one to train in.
            raise ValueError(
                f"{arguments.model} has no MTP head; {how_to_train(arguments)}. {OTHER_KINDS}"
            )
        kind = write_with(model, drafter, folder, arguments.dtype or "auto")
        has_code = model.code_request is not None
        write_text(folder / CARD_FILE, bundle_card(model.base, model.is_adapter, has_code, kind))
    if not has_licence(model.base):
        warnings.warn(
            f"No licence was found among the files of {model.base.source}, so the bundle has "
            "none. Add the model's before you share it.",
            stacklevel=1,
        )
    out = shlex.quote(str(arguments.out))
    print(f"Saved the {'merged ' * model.is_adapter}model and its head in {arguments.out}.")
    print(f"Serve it with:\nmtp serve {out}{' --trust-remote-code' * has_code}")
    print(f"Share it with:\nhf upload OWNER/NAME {out}")
