"""Sets up the gateway's rules for a job of pooled experts."""

import random

from edgefl.methods.method import Method
from edgefl.methods.pooled.dealing import Footprint
from edgefl.rounds.coordinator import Coordinator
from edgefl.rounds.pooled_coordinator import PooledCoordinator, Pooling
from edgefl.rounds.pooled_rollout import PooledRollout
from edgefl.wire.keys import PublicKeys
from edgefl_gateway.deals import saved_deal
from edgefl_gateway.releases import signer
from edgefl_gateway.store import Store
from edgefl_models.pooling.layout import BackboneKit


def pooled_rules(store: Store, method: Method, now: float) -> Coordinator:
    def keys_of(device: str) -> PublicKeys:
        known = store.registration(device)
        assert known and known.keys
        return known.keys

    assignment, footprint = store.assignment(), Footprint.of(BackboneKit(store.kit().folder))
    return PooledCoordinator(
        assignment.job,
        method,
        store.state(),
        PooledRollout(assignment.job, store.book().releases, signer(store), now),
        store,
        now,
        random.Random(),
        paused=assignment.paused,
        pooling=Pooling(footprint, saved_deal(store), keys_of),
    )
