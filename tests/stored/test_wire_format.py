"""Every record that travels keeps its name and its fields, in order. Later ones are appended.

messages-1.json holds one of each, as the release of format 1 encoded it. It is never replaced.
Its records of secure aggregation are of a protocol that no job can ask for any more.
"""

import json
from pathlib import Path

import msgspec
import pytest

from edgefl.methods.pooled_experts import records as pooled
from edgefl.methods.split import records as split
from edgefl.transport.calls import frames
from edgefl.wire import envelope, invitation, messages, parcels

RECORDED = json.loads(Path(__file__).with_name("messages-1.json").read_text())
MODULES = {
    "message": messages,
    "envelope": envelope,
    "invitation": invitation,
    "parcel": parcels,
    "call": frames,
    "pooled": pooled,
    "split": split,
}
CLASS_NAMES = {"call/Standing": "CallState"}


def begins_with(written, recorded):
    if isinstance(recorded, list):
        return len(written) >= len(recorded) and all(map(begins_with, written, recorded))
    return (type(written), written) == (type(recorded), recorded)


@pytest.mark.parametrize("key", [key for key in RECORDED if not key.startswith("secure/")])
def test_a_released_record_is_read_and_written_as_it_was(key):
    (module, name), (fields, recorded) = key.split("/"), RECORDED[key]
    kind = getattr(MODULES[module], CLASS_NAMES.get(key, name))
    record = msgspec.msgpack.decode(bytes.fromhex(recorded), type=kind)
    written = msgspec.msgpack.encode(record)
    assert begins_with(*map(msgspec.msgpack.decode, (written, bytes.fromhex(recorded))))
    assert begins_with(list(kind.__struct_fields__), fields.split())
    if issubclass(kind, messages.Message):
        assert kind.wire_name == name.lower()
