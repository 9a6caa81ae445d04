"""A head as others get it: with a card, and with nothing that tells of this machine."""

import json
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]
from torch import Tensor

from mtp.files import write_text
from mtp.head.config import MODEL_TYPE, HeadConfig
from mtp.head.folder import CONFIG_FILE, WEIGHTS_FILE, write_folder

CARD_FILE = "README.md"
TAGS = ["speculative-decoding", "multi-token-prediction", "fused-mtp"]


def hub_name(name: str) -> str:
    """Return a hub id as it is, and nothing for a path. An id holds no character of Markdown's."""
    try:
        validate_repo_id(name)
    except HFValidationError:
        return ""
    return "" if Path(name).exists() else name


def write_shared(
    folder: Path, config: HeadConfig, state: Mapping[str, Tensor], draft_vocab: Tensor | None
) -> None:
    """Write a head folder whose base is known by its hub id, or else by its fingerprint alone."""
    write_folder(
        folder, replace(config, base_model=hub_name(config.base_model)), state, draft_vocab
    )


def front_matter(fields: Mapping[str, object]) -> str:
    """Return a card's metadata, less the empty fields. JSON is YAML too, and quotes anything."""
    lines = [f"{name}: {json.dumps(value)}\n" for name, value in fields.items() if value]
    return f"---\n{''.join(lines)}---\n"


def push_head(
    config: HeadConfig,
    state: Mapping[str, Tensor],
    draft_vocab: Tensor | None,
    repo_id: str,
    *,
    private: bool | None,
    token: str | bool | None,
    revision: str | None,
    commit_message: str | None,
    create_pr: bool,
) -> str:
    """Upload a head folder in one commit, and return the commit's address."""
    api = HfApi(token=token)
    repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
    if revision is not None and not create_pr and not revision.startswith("refs/"):
        api.create_branch(repo_id, branch=revision, exist_ok=True)
    present = set(api.list_repo_files(repo_id, revision=revision))
    with tempfile.TemporaryDirectory() as scratch:
        if present & {CONFIG_FILE, WEIGHTS_FILE} and not (
            CONFIG_FILE in present and _holds_head(api, repo_id, revision, scratch)
        ):
            raise FileExistsError(
                f"{repo_id} holds a model that isn't a head, and pushing would overwrite it; "
                "choose another repository, or put both in one with `mtp bundle`"
            )
        write_shared(folder := Path(scratch, "head"), config, state, draft_vocab)
        if CARD_FILE not in present:  # Its owner may have edited it.
            write_text(folder / CARD_FILE, _card(repo_id, hub_name(config.base_model)))
        commit = api.create_commit(
            repo_id,
            [CommitOperationAdd(path.name, path) for path in folder.iterdir()],
            revision=revision,
            commit_message=commit_message or "Upload an MTP head",
            create_pr=create_pr,
        )
    return commit.commit_url


def _holds_head(api: HfApi, repo_id: str, revision: str | None, scratch: str) -> bool:
    path = Path(api.hf_hub_download(repo_id, CONFIG_FILE, revision=revision, cache_dir=scratch))
    try:
        return bool(json.loads(path.read_bytes())["model_type"] == MODEL_TYPE)
    except (KeyError, TypeError, ValueError):
        return False


def _card(repo_id: str, base: str) -> str:
    return f"""{front_matter({"base_model": base, "library_name": "fused-mtp", "tags": TAGS})}
# MTP head

This head drafts tokens for {f"`{base}`" if base else "the model that it was made for"}, which \
checks them: the same text arrives sooner.
It needs that model, whose licence may apply to it too. With fused-mtp installed:

```sh
mtp generate {base or "MODEL"} "Why is the sky blue?" --head {repo_id}
```

In Python, `mtp.enable(model, "{repo_id}")` makes `model.generate` draft with it.
"""
