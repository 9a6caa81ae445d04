"""Whether a command describes the run that a folder holds."""

import math
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from mtp.checkpoint.base import fields_from_base
from mtp.checkpoint.identity import same_fingerprint
from mtp.data.sources import address, fingerprint
from mtp.model.linear import format_shares, is_quantized
from mtp.train.run.folder import RUN_FORMAT_VERSION, RunFolder
from mtp.train.run.migration import migrate, with_new_fields
from mtp.train.settings import Settings

_DECIDE_THE_TEXT = ("seed", "data")
_DECIDE_THE_TRAINING = ("tokens", "epochs", "init")
# How far the same base's states may be apart on two devices.
_FP32_ROUNDING, _HALF_ROUNDING = 0.01, 0.1


def claim(
    folder: RunFolder, base: PreTrainedModel, signature: list[float], settings: Settings
) -> None:
    """Start a run in the locked folder, or make sure that the one there is this one.

    `signature` is a sample of the base's states.
    """
    sources = [*settings.data, *filter(None, [settings.init])]
    wanted = {
        "base_fingerprint": fields_from_base(base)["base_fingerprint"],
        "base_signature": signature,
        "precision": _precision(base),
        "tokens": settings.tokens,
        "epochs": settings.epochs,
        "seed": settings.seed,
        "data": [address(source) for source in settings.data],
        "init": settings.init and address(settings.init),
        "fingerprints": {address(source): fingerprint(source) for source in sources},
    }
    if not folder.manifest.exists():
        folder.note(**with_new_fields({"format_version": RUN_FORMAT_VERSION, **wanted}))
        return
    # A run that failed at once, as from a mistyped --data, binds nothing.
    if folder.state.exists() or any(folder.corpus.glob("*.safetensors")):
        _compare(folder, _following_moves(with_new_fields(folder.read()), wanted), wanted)
    migrate(folder, base)
    folder.note(**wanted)


def _precision(base: PreTrainedModel) -> str:
    dtype = str(base.dtype).removeprefix("torch.")
    if is_quantized(base):  # Q4_K_M and Q4_K_S differ only in the shares.
        shares = ", ".join(f"{share:.1%} {name}" for name, share in format_shares(base).items())
        return f"quantised {dtype} ({shares})"
    return f"quantised {dtype}" if getattr(base.config, "quantization_config", None) else dtype


def _following_moves(stored: dict[str, Any], wanted: dict[str, Any]) -> dict[str, Any]:
    """Give the stored sources the places where the command now has them."""

    def followed(old: str) -> str:
        was, places = stored.get("fingerprints", {}).get(old), wanted["fingerprints"]
        for new, now in () if old in places else places.items():
            # Earlier releases noted only the path.
            has_its_name = Path(new).name == Path(old).name and not Path(old).exists()
            if now and (now == was if was else has_its_name):
                return str(new)
        return old

    init = stored["init"]
    return stored | {"data": list(map(followed, stored["data"])), "init": init and followed(init)}


def _compare(folder: RunFolder, stored: dict[str, Any], wanted: dict[str, Any]) -> None:
    def refuse(what: str, remedy: str = "") -> FileExistsError:
        return FileExistsError(f"{folder.path} holds a run {what}; {remedy}choose another --out")

    def flags(names: tuple[str, ...]) -> str:
        return " ".join(_flag(n, stored[n]) for n in names if stored[n] != wanted[n])

    # Precision comes first, as quantising changes the fingerprint too. No formats are recorded for
    # a checkpoint that transformers loaded, as it did every packed one in earlier releases.
    if stored["precision"] not in (wanted["precision"], wanted["precision"].partition(" (")[0]):
        raise refuse(
            f"with a {stored['precision']} model, and this one is {wanted['precision']}",
            "load it in the same way to resume, or ",
        )
    if not same_fingerprint(stored["base_fingerprint"], wanted["base_fingerprint"]):
        raise refuse("for another model")
    ours = wanted["base_signature"]
    rounding = _FP32_ROUNDING if wanted["precision"] == "float32" else _HALF_ROUNDING
    if math.dist(stored.get("base_signature", ours), ours) > rounding * math.hypot(*ours):
        raise refuse("for another fine-tune of this model", "to repair its head with --init, ")
    if others := flags(_DECIDE_THE_TEXT):
        raise refuse(f"with {others}", "pass the same to resume it, or ")
    if folder.state.exists() and (others := flags(_DECIDE_THE_TRAINING)):
        raise refuse(
            f"with {others}",
            f"pass the same to resume it, delete {folder.state} to train anew on its corpus, or ",
        )


def _flag(name: str, value: Any) -> str:
    if value is None or value == []:
        return f"no --{name}"
    return f"--{name} {' '.join(value) if isinstance(value, list) else value}"
