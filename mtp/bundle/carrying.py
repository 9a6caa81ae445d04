"""Putting a drafter of any kind into a bundle."""

from pathlib import Path

from mtp.bundle import model_files
from mtp.bundle.entry import DRAFTER_HOOK, HOOK
from mtp.bundle.whole_model import WholeModel, check_fit
from mtp.checkpoint.files import Checkpoint
from mtp.checkpoint.finding import BUNDLED_DRAFTER, BUNDLED_HEAD, HOOK_FILE
from mtp.checkpoint.layout import Layout
from mtp.checkpoint.reading import read_layout
from mtp.draft.head import MtpDraft
from mtp.draft.loading import bundled_drafter
from mtp.draft.stored import StoredDrafter
from mtp.draft.stored_model import StoredModel
from mtp.files import write_text
from mtp.head.sharing import write_shared


def write_with(
    model: WholeModel, drafter: Layout | StoredDrafter | StoredModel, folder: Path, dtype: str
) -> str:
    """Write the model, the drafter and the hook. Return the drafter's kind.

    An MTP head makes a bundle of format 1, which older releases read too.
    """
    if isinstance(drafter, Layout):
        head = read_layout(drafter)
        model.write(folder, dtype)
        check_fit(drafter, folder)
        write_shared(folder / BUNDLED_HEAD, head.config, head.state, head.draft_vocab)
        write_text(folder / HOOK_FILE, HOOK)
        return MtpDraft.kind
    _copy(drafter, inside := folder / BUNDLED_DRAFTER)
    bundled_drafter(inside)  # Its files may have had names that a folder doesn't stand for.
    model.write(folder, dtype)
    write_text(folder / HOOK_FILE, DRAFTER_HOOK)
    return drafter.kind


def _copy(drafter: StoredDrafter | StoredModel, folder: Path) -> None:
    if isinstance(drafter, StoredDrafter):  # vLLM needs even the base's name in its config.
        files = model_files.fetch_weights(drafter.checkpoint)
        model_files.place(files | model_files.setting_files(drafter.checkpoint), folder)
    elif isinstance(drafter.files, Checkpoint):
        if (small := WholeModel(drafter.spec)).code_request:
            raise ValueError(
                f"{drafter.spec.source} asks for its own code in {small.code_request}, and a "
                "bundle never runs its drafter's; give another smaller model"
            )
        small.write(folder, "auto")
    else:  # A file of ollama's has no name to be found by.
        paths = drafter.files.paths
        names = [path.name for path in paths] if len(paths) > 1 else ["model.gguf"]
        model_files.place(dict(zip(names, paths, strict=True)), folder)
