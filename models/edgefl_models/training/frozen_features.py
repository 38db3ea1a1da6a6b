"""Remembers what a frozen pretrained model made of each input, for a head that trains alone."""

import hashlib

import torch

from edgefl_models.tasks.heads.base import Network, Tensors
from edgefl_models.tasks.heads.pooled import PooledNetwork

ENTRY_OVERHEAD_BYTES = 150


class FrozenFeatures:
    """A cache of a frozen backbone's features, by input."""

    def __init__(self, network: Network, max_bytes: int) -> None:
        spec = network.spec
        frozen = spec.model.pretrained and spec.train.only == "head"
        self._network = network if frozen and isinstance(network, PooledNetwork) else None
        self._limit = max_bytes // (4 * network.backbone.width + ENTRY_OVERHEAD_BYTES)
        self._known: dict[bytes, bytes] = {}

    def added_to(self, row: Tensors) -> Tensors:
        """For a batch of one. Any other kind of model gets its row back as it is."""
        if self._network is None:
            return row
        inputs = torch.cat([row[name].double() for name in self._network.input_names()])
        key = hashlib.blake2b(inputs.cpu().numpy().tobytes(), digest_size=16).digest()
        if (values := self._known.get(key)) is None:
            values = self._network.features(row).cpu().numpy().tobytes()
            if len(self._known) < self._limit:  # draws are even, so evicting would gain nothing
                self._known[key] = values
        features = torch.frombuffer(bytearray(values), dtype=torch.float32)
        return {**row, "features": features.to(inputs.device).unsqueeze(0)}
