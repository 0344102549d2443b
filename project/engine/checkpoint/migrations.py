"""Bringing a checkpoint of an earlier format up to date, in place."""

from typing import Any

from project.data.split_record import SplitRecord
from project.engine.checkpoint.extra_state import EXTRA_STATE, encode_extra_state
from project.errors import UserError

FORMAT = 2
ENTRY = "quintet"


def migrate(checkpoint: Any, name: object) -> None:
    if not isinstance(checkpoint, dict) or ENTRY not in checkpoint:
        raise UserError(
            f"{name} is not a Quintet checkpoint. If one of the original programs saved it, import it with "
            "python -m project.convert."
        )
    if (version := checkpoint[ENTRY]["format"]) > FORMAT:
        raise UserError(f"{name} has format {version}, and this release reads up to {FORMAT}. Upgrade Quintet.")
    if version == 1:
        _from_format_1(checkpoint)
    checkpoint[ENTRY]["format"] = FORMAT


def _from_format_1(checkpoint: dict[str, Any]) -> None:
    checkpoint[ENTRY] |= {"bases": [], "omitted": []}
    entry, record = checkpoint[ENTRY], SplitRecord()
    if entry["data"] is not None:
        positional = entry["data"]["arguments"] | {"size": entry["data"]["size"], "facts": entry["facts"]}
        record = SplitRecord(validates_on_test=True, positional=positional)
    checkpoint["state_dict"][EXTRA_STATE] = encode_extra_state(entry["facts"], record)
    for name in ("mean", "std"):
        # These arguments now win over the stored statistics, which a warm start may have replaced.
        stored = checkpoint["state_dict"].get(f"net.normalise.{name}")
        if checkpoint["hyper_parameters"].get(name) and stored is not None:
            checkpoint["hyper_parameters"][name] = stored.flatten().tolist()
    for optimizer in checkpoint.get("optimizer_states", ()):
        for group in optimizer["param_groups"]:
            group["initial_lr"] = group.pop("peak_lr")
