"""`gateway init --root`: enrols a new gateway with its root, and takes the root's job."""

import time
from contextlib import closing

from edgefl.transport.address import check_password_stays_secret, parse_address
from edgefl.transport.connection import Connection
from edgefl.transport.events import Events
from edgefl.transport.link import Connected, Packet
from edgefl.uplink.membership import Membership
from edgefl.uplink.routes import broker_address
from edgefl.wire.invitation import Invitation
from edgefl.wire.keys import Identity
from edgefl.wire.messages import Status
from edgefl_gateway.records import BrokerRecord
from edgefl_gateway.region.adoption import adopt_offer
from edgefl_gateway.region.home import Region, RootHome
from edgefl_gateway.region.uplink import RootUplink
from edgefl_gateway.store import GatewayStore
from edgefl_models.errors import EdgeflError

SILENCE_S = 30.0


def join_root(
    store: GatewayStore, invitation: Invitation, settings: dict[str, int | float]
) -> None:
    """The gateway's own client certificate, if it has one, is shown to the root's broker too."""
    home, broker = RootHome(store), store.setup().broker
    _check_brokers_fit(broker, invitation)
    identity = Identity.generate(invitation.post_quantum)
    home.save_membership(Membership(invitation, identity, (broker.certificate, broker.key)))
    home.save_region(Region(settings))
    Connection(broker_address(home), "", (), lambda *_: None).close()
    if trouble := _fetch_job(home):
        spent = (
            " The token is now used: get another with "
            f"`edgefl gateway invite DIR {invitation.device} --replace`."
        )
        raise EdgeflError(trouble + spent * (home.membership().certificate is not None))
    adopt_offer(home)


def _check_brokers_fit(own: BrokerRecord, invitation: Invitation) -> None:
    here, there = parse_address(own.url), parse_address(invitation.broker)
    check_password_stays_secret(there)
    is_shared = (here.host, here.port) == (there.host, there.port)
    if is_shared and (own.private or invitation.enrolment):
        raise EdgeflError(
            f"{here} is the root's broker, and a Mosquitto from --mosquitto carries only one "
            "fleet. Give this region a --broker on another host or port."
        )


def _fetch_job(home: RootHome) -> str:
    events, heard_at = Events(), time.monotonic()
    uplink = RootUplink(home, events.post, lambda: None)
    with uplink.session.link, closing(events):
        while not (uplink.has_new_job or uplink.objection):
            if (now := time.monotonic()) > heard_at + SILENCE_S:
                return (
                    uplink.problem or "The root does not answer. Is `edgefl gateway run` running?"
                )
            uplink.on_tick(now)
            if isinstance(event := events.next(), Packet | Connected):
                uplink.handle(event)
                heard_at = now if isinstance(event, Packet) else heard_at
        if uplink.has_new_job:
            uplink.session.send(Status("stopped", serial=uplink.session.first_serial))
    return uplink.objection
