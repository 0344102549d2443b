"""What travels with a task's weights in its `state_dict`: the facts that build its network, and its split record."""

import json
from typing import Any

import numpy as np
import torch

from project.data.split_record import SplitRecord

EXTRA_STATE = "_extra_state"


def encode_extra_state(facts: dict[str, Any], record: SplitRecord) -> torch.Tensor:
    """As bytes, since tools expect a `state_dict` to hold only tensors."""
    return torch.tensor(np.frombuffer(json.dumps(facts).encode() + b"\0" + record.as_bytes, np.uint8))


def decode_extra_state(state: torch.Tensor) -> tuple[dict[str, Any], SplitRecord]:
    facts, _, record = state.cpu().byte().numpy().tobytes().partition(b"\0")
    return json.loads(facts), SplitRecord.from_bytes(record)
