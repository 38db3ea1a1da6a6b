"""Picks the rules by which the gateway leads its job, and sets them up from its folder."""

import random
from collections.abc import Callable
from functools import partial

from edgefl.job import Job
from edgefl.methods.method import Method
from edgefl.methods.pooled.dealing import Footprint
from edgefl.methods.split.copies import Copies
from edgefl.rounds.coordinator import Coordinator
from edgefl.rounds.one_shot_coordinator import OneShotCoordinator
from edgefl.rounds.pooled_coordinator import PooledCoordinator, Pooling
from edgefl.rounds.pooled_rollout import PooledRollout
from edgefl.rounds.regional_coordinator import RegionalCoordinator
from edgefl.rounds.regional_rollout import RegionalRollout
from edgefl.rounds.rollout import Rollout
from edgefl.rounds.split_coordinator import SplitCoordinator
from edgefl.wire.keys import PublicKeys
from edgefl_gateway.deals import saved_deal
from edgefl_gateway.region.home import RootHome, is_region
from edgefl_gateway.releases import signer
from edgefl_gateway.store import Store
from edgefl_models.pooling.layout import BackboneKit


def rules_for(store: Store, method: Method, copies: Copies | None, now: float) -> Coordinator:
    """Only a split job has `copies`."""
    assignment = store.assignment()
    coordinator, rollout = _kinds(store, assignment.job, copies)
    return coordinator(
        assignment.job,
        method,
        store.state(),
        rollout(assignment.job, store.book().releases, signer(store), now),
        store,
        now,
        random.Random(),
        paused=assignment.paused,
    )


def _kinds(
    store: Store, job: Job, copies: Copies | None
) -> tuple[Callable[..., Coordinator], type[Rollout]]:
    if is_region(store):
        return partial(RegionalCoordinator, standing=RootHome(store).standing()), RegionalRollout
    if job.pools_experts:
        return partial(PooledCoordinator, pooling=_pooling(store)), PooledRollout
    if copies:
        return partial(SplitCoordinator, places=copies), Rollout
    return OneShotCoordinator if job.uploads_once else Coordinator, Rollout


def _pooling(store: Store) -> Pooling:
    def keys_of(device: str) -> PublicKeys:
        known = store.registration(device)
        assert known and known.keys
        return known.keys

    return Pooling(Footprint.of(BackboneKit(store.kit().folder)), saved_deal(store), keys_of)
