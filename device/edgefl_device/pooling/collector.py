"""Builds the device's own bundle, from its backbone and the experts that their hosts give."""

import logging
import threading
from collections.abc import Collection
from pathlib import Path

from edgefl.methods.pooled.asking import Unanswered
from edgefl.methods.pooled.collecting import check_consent, fetch_experts
from edgefl.methods.pooled.host import NO_CONSENT
from edgefl_device.pooling.peers import Peers
from edgefl_models.errors import EdgeflError
from edgefl_models.files import new_folder
from edgefl_models.pooling.assembly import assemble_bundle

log = logging.getLogger(__name__)


class Collector(threading.Thread):
    """Goes `without` the hosts named. When it has ended, `error` is set if there is no bundle."""

    def __init__(self, peers: Peers, bundle: Path, without: Collection[str]) -> None:
        super().__init__(daemon=True, name=f"{peers.name} collecting")
        self.error: Exception | None = None
        self._peers, self._bundle, self._without = peers, bundle, set(without)

    def run(self) -> None:
        try:
            self._collect()
        except Unanswered as failed:
            fix = "`edgefl device run --share-experts`"
            if NO_CONSENT not in failed.reasons.values():
                fix += " again, or you name them with --without"
            self.error = EdgeflError(
                f"not all experts could be collected ({failed}). Use `edgefl device collect` once "
                f"those hosts run {fix}"
            )
        except Exception as error:  # the device's loop decides whether it is fatal
            self.error = error

    def _collect(self) -> None:
        peers, last = self._peers, self._peers.checkpoint.turn
        if not last.turns:
            raise EdgeflError("this device has taken no turn, so it has no backbone")
        pool = peers.pool()
        if unknown := self._without - pool.hosts:
            raise EdgeflError(f"--without names {', '.join(sorted(unknown))}, which hosts nothing")
        hosts = pool.hosts - self._without
        check_consent(peers.exchange, hosts)
        experts = fetch_experts(peers.exchange, pool, peers.kit, hosts)
        with new_folder(self._bundle) as folder:
            missing = assemble_bundle(peers.kit, peers.backbone()[0], experts, folder)
        if missing:
            lost = ", ".join(sorted(pool.hosts - hosts))
            log.warning("the model routes around the %d experts of %s", len(missing), lost)
