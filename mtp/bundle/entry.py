"""What a bundle's `custom_generate/generate.py` calls. Bundles on the hub name these functions."""

import threading
from typing import Any

from mtp.draft.loading import load_head
from mtp.generation.override import enable, is_bundle_hook

# transformers checks a plain import itself, and would advise installing another project's `mtp`.
_HOOK = '''"""Makes `generate` draft with {summary}, format {format}."""

try:
    from mtp.bundle.entry import generate_v{format}
except ImportError as error:
    raise ImportError(
        "This model drafts through fused-mtp: install or upgrade that package, or load the model "
        "without trust_remote_code to decode plainly."
    ) from error


def generate(*args, model, **kwargs):
    return generate_v{format}(model, *args, **kwargs)


generate.enables_mtp = True
'''
HOOK = _HOOK.format(summary="the head in mtp_head/. fused-mtp bundle", format=1)
DRAFTER_HOOK = _HOOK.format(summary="what is in drafter/. A bundle of fused-mtp", format=2)

_FIRST_CALL = threading.Lock()


def generate_v1(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("custom_generate") is not None:  # As from `mtp.generate`, with a head of its own.
        return type(model).generate(model, *args, **kwargs)
    with _FIRST_CALL:
        if "_bundle_generate" not in vars(model):
            head = load_head(model)
            hook = vars(model).pop("generate", None)
            model._bundle_generate = enable(model, head)
            # The handle replaces transformers' own binding, but not what a caller put around it.
            if hook is None:
                del model.generate
            elif not is_bundle_hook(hook):
                model.generate = hook
    return model._bundle_generate(*args, **kwargs)


# A release that lacks this name can't read a bundle's `drafter/`, and the hook says to upgrade.
generate_v2 = generate_v1
