"""A bundle's model card. The model's own may tell of the machine and the data of its training."""

from contextlib import suppress
from typing import Any

from huggingface_hub import ModelCard

from mtp.bundle.model_files import licence_files
from mtp.checkpoint.files import Checkpoint
from mtp.checkpoint.finding import BUNDLED_DRAFTER, BUNDLED_HEAD, HOOK_FILE
from mtp.draft.head import MtpDraft
from mtp.head.sharing import CARD_FILE, TAGS, front_matter, hub_name

_INHERITED = ("license", "license_name", "license_link", "language")


def bundle_card(base: Checkpoint, is_merged: bool, has_code: bool, kind: str) -> str:
    name = hub_name(base.source)
    fields = {"base_model": name, "library_name": "transformers", "pipeline_tag": "text-generation"}
    model = f"`{name}`" if name else "a language model"
    code = ", and the model's own code" * has_code
    title, what, it, place = kind, "a multi-token-prediction head", "head", BUNDLED_HEAD
    licence = "licence applies"
    if kind != MtpDraft.kind:
        title, what, it, place = "drafter", f"a drafter ({kind})", "drafter", BUNDLED_DRAFTER
        licence += ", and so does the drafter's"
    return f"""{front_matter(_inherited(base) | fields | {"tags": [*TAGS, "custom_generate"]})}
# A model with its {title}

This is {model}{" with an adapter merged in" * is_merged}, and {what} for it.
The {it} drafts tokens and the model checks them, so the same text arrives sooner. The model's
{licence}. With fused-mtp installed, and this folder or repository as `BUNDLE`:

```sh
mtp chat BUNDLE{" --trust-remote-code" * has_code}
mtp serve BUNDLE{" --trust-remote-code" * has_code}
```

```python
from transformers import pipeline

chat = pipeline("text-generation", BUNDLE, trust_remote_code=True)
print(chat([{{"role": "user", "content": "Why is the sky blue?"}}]))
```

`trust_remote_code` runs `{HOOK_FILE}`{code}.
That file makes `generate` draft with the {it} in `{place}/`. Any other program can ignore
both, and load this as an ordinary model.
"""


def has_licence(base: Checkpoint) -> bool:
    return "license" in _inherited(base) or bool(licence_files(base))


def _inherited(base: Checkpoint) -> dict[str, Any]:
    stored: dict[str, Any] = {}
    if base.folder.has(CARD_FILE):
        text = base.folder.fetch(CARD_FILE).read_text(encoding="utf-8-sig", errors="replace")
        with suppress(Exception):  # A card is free text, and YAML has errors of its own.
            stored = vars(ModelCard(text, ignore_metadata_errors=True).data)
    return {name: stored[name] for name in _INHERITED if isinstance(stored.get(name), str | list)}
