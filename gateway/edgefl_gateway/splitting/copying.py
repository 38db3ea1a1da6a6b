"""Builds the copies of the gateway's layers that devices train."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from edgefl.methods.split.copies import Copies
from edgefl.methods.split.crossing import Crossing
from edgefl_gateway.store import GatewayStore
from edgefl_models.training.choices import Choices

if TYPE_CHECKING:
    from edgefl.methods.split.model.remote_part import RemotePart


def copies_for(store: GatewayStore) -> Copies:
    """torch is loaded when the first turn begins, so a gateway that only serves needs none."""
    job, building = store.assignment().job, threading.Lock()
    crossing, choices = Crossing(job, store.package()), Choices()

    def new_part() -> RemotePart:
        with building:
            import torch

            from edgefl.methods.split.model.remote_part import RemotePart
            from edgefl_models.architectures.base import Runtime

            # The cores go to different devices, and a result does not depend on their number.
            torch.set_num_threads(1)
            device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
            return RemotePart(crossing.placement, Runtime(device=device, choices=choices))

    return Copies(job, crossing, new_part)
