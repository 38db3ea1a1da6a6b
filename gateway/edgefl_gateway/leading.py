"""Picks the rules by which the gateway leads its job, and sets them up from its folder."""

import random
from collections.abc import Callable
from functools import partial

from edgefl.job import Job
from edgefl.methods.one_shot.coordinator import OneShotCoordinator
from edgefl.methods.pooled_experts.coordinator import PooledCoordinator, Pooling
from edgefl.methods.pooled_experts.model.layout import BackbonePackage
from edgefl.methods.pooled_experts.placement import Footprint
from edgefl.methods.pooled_experts.round import PooledRollout
from edgefl.methods.split.copies import Copies
from edgefl.methods.split.round import SplitCoordinator
from edgefl.regions.coordinator import RegionalCoordinator
from edgefl.regions.rollout import RegionalRollout
from edgefl.rounds.coordinator import Coordinator
from edgefl.rounds.rollout import Rollout
from edgefl.rounds.strategy import Strategy
from edgefl.wire.keys import PublicKeys
from edgefl_gateway.deals import saved_deal
from edgefl_gateway.region.home import RootHome, is_region
from edgefl_gateway.releases import signer
from edgefl_gateway.store import GatewayStore


def rules_for(
    store: GatewayStore, method: Strategy, copies: Copies | None, now: float
) -> Coordinator:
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
    store: GatewayStore, job: Job, copies: Copies | None
) -> tuple[Callable[..., Coordinator], type[Rollout]]:
    if is_region(store):
        return partial(RegionalCoordinator, standing=RootHome(store).standing()), RegionalRollout
    if job.pools_experts:
        return partial(PooledCoordinator, pooling=_pooling(store)), PooledRollout
    if copies:
        return partial(SplitCoordinator, places=copies), Rollout
    return OneShotCoordinator if job.uploads_once else Coordinator, Rollout


def _pooling(store: GatewayStore) -> Pooling:
    def keys_of(device: str) -> PublicKeys:
        known = store.registration(device)
        assert known and known.keys
        return known.keys

    return Pooling(
        Footprint.of(BackbonePackage(store.package().folder)), saved_deal(store), keys_of
    )
