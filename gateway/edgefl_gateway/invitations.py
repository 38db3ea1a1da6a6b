"""`gateway invite`: one token for one device."""

import secrets
from collections.abc import Sequence

from edgefl.transport.address import parse_address
from edgefl.wire.gateway_channel import Registration
from edgefl.wire.invitation import Invitation, write_token
from edgefl.wire.topics import check_name
from edgefl_gateway.store import Store
from edgefl_models.errors import EdgeflError


def invite(store: Store, names: Sequence[str], broker: str | None = None) -> list[str]:
    """A new token voids an earlier one for the same name, unless that was used."""
    setup, tokens = store.setup(), []
    broker = broker or setup.broker
    parse_address(broker)
    if len(set(names)) < len(names):
        raise EdgeflError("A name is given twice. Each device needs its own.")
    with store.database.transaction():
        for name in names:
            check_name(name)
            if (known := store.registration(name)) and known.keys:
                raise EdgeflError(f'"{name}" is already enrolled. Invite a different name.')
            secret = secrets.token_bytes(32)
            store.database.put("device", Registration(secret, None), name)
            root = setup.root.public.signing
            tokens.append(
                write_token(Invitation(setup.fleet, name, broker, root, secret, setup.authority))
            )
    return tokens
