import hashlib
import zlib

import msgspec
import pytest

from edgefl.storage.database import Damaged, Database
from edgefl_gateway.audit_log import AuditLog, LogBlock


@pytest.fixture
def log(tmp_path):
    database = Database(tmp_path / "gateway.db", create=True)
    log = AuditLog(database)
    with database.transaction():
        for number in range(700):
            log.append("round", round=number, devices=["a", "b"])
    return log, database


def test_each_hash_covers_its_entry_and_all_before_it(log):
    head, entries = bytes(32), list(log[0].entries())
    assert [entry["round"] for entry in entries] == list(range(700))
    for entry in entries:
        stated = entry.pop("hash")
        head = hashlib.sha256(head + msgspec.json.encode(entry)).digest()
        assert head.hex() == stated


def test_an_altered_entry_breaks_the_chain(log):
    log, database = log
    block = database.get("audit", LogBlock, 1)
    lines = zlib.compress(zlib.decompress(block.lines).replace(b'"b"', b'"c"', 1))
    database.put("audit", msgspec.structs.replace(block, lines=lines), 1)
    with pytest.raises(Damaged, match="altered"):
        list(log.entries())


def test_an_entry_goes_with_the_transaction_that_fails(log):
    log, database = log
    with pytest.raises(RuntimeError), database.transaction():
        log.append("revocation", device="a")
        raise RuntimeError
    assert len(list(log.entries())) == 700
