"""`mtp graft`."""

import argparse

from mtp.cli.options import Commands, add_checkpoint_options, add_out_option


def add_parser(commands: Commands) -> None:
    summary = "copy a checkpoint that lost its head, with the head put back"
    parser = commands.add_parser("graft", help=summary, description=summary)
    parser.add_argument("head", metavar="HEAD", help="a head folder, or the original checkpoint")
    add_checkpoint_options(parser)
    parser.add_argument("--head-revision", metavar="REVISION", help="the same, for HEAD")
    add_out_option(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from mtp.checkpoint.files import Checkpoint
    from mtp.checkpoint.finding import find_head
    from mtp.checkpoint.grafting import graft
    from mtp.checkpoint.reading import read_layout
    from mtp.draft.loading import require_a_model, require_mtp_head
    from mtp.files import writing
    from mtp.model.spec import ModelSpec

    require_mtp_head(arguments.head, arguments.head_revision, "mtp graft")
    require_a_model(ModelSpec(arguments.checkpoint, revision=arguments.revision))
    with writing(arguments.out, "new folder") as folder:
        target = Checkpoint(arguments.checkpoint, arguments.revision)
        head = read_layout(find_head(arguments.head, arguments.head_revision))
        family = graft(head, target, folder)
    print(f"Saved the model in {arguments.out}, with its head under {family.name}'s names.")
