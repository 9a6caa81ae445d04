"""What a bundle's `custom_generate/generate.py` calls. Bundles on the hub name `generate_v1`."""

import threading
from typing import Any

from mtp.checkpoint.loading import load_head
from mtp.generation.override import enable, is_bundle_hook

# transformers checks a plain import itself, and would advise installing another project's `mtp`.
HOOK = '''"""Makes `generate` draft with the head in mtp_head/. fused-mtp bundle, format 1."""

try:
    from mtp.bundle.entry import generate_v1
except ImportError as error:
    raise ImportError(
        "This model drafts through fused-mtp: install or upgrade that package, or load the model "
        "without trust_remote_code to decode plainly."
    ) from error


def generate(*args, model, **kwargs):
    return generate_v1(model, *args, **kwargs)


generate.enables_mtp = True
'''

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
