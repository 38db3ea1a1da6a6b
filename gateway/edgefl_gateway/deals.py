"""Who hosts which expert, in a job of pooled experts. It is settled once, before round 1."""

import logging
from collections import Counter

from edgefl.methods.pooled_experts.records import ExpertPlacement
from edgefl_gateway.store import GatewayStore

log = logging.getLogger(__name__)


def save_deal(store: GatewayStore, deal: ExpertPlacement) -> None:
    with store.database.transaction():
        store.database.put("deal", deal, store.assignment().number)
        shares = hosted_experts(store)
        store.audit.append("deal", experts=shares)
    log.info("dealt the experts: %s", ", ".join(f"{n} to {name}" for name, n in shares.items()))


def saved_deal(store: GatewayStore) -> ExpertPlacement | None:
    return store.database.get("deal", ExpertPlacement, store.assignment().number)


def hosted_experts(store: GatewayStore) -> dict[str, int]:
    return dict(Counter(sorted(host for layer in saved_deal(store) or () for host in layer)))
