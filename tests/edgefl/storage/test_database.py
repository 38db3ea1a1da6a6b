import sqlite3
from contextlib import closing

import pytest

from edgefl.storage.database import FORMAT, Damaged, Database
from edgefl_models.errors import EdgeflError


@pytest.fixture
def path(tmp_path):
    with closing(Database(tmp_path / "state.db", create=True)) as database:
        database.put("note", "the committed value")
    return database.path


def test_interrupted_transaction_changes_nothing(path):
    with closing(Database(path)) as database:
        with pytest.raises(KeyboardInterrupt), database.transaction():
            database.put("note", "another")
            raise KeyboardInterrupt
        assert database.require("note", str) == "the committed value"


def test_flipped_byte_in_a_record_is_noticed(path):
    path.write_bytes(path.read_bytes().replace(b"committed", b"commitzed"))
    with closing(Database(path)) as database, pytest.raises(Damaged, match="checksum"):
        database.get("note", str)


def test_file_from_a_newer_version_asks_for_an_upgrade(path):
    with closing(sqlite3.connect(path)) as raw:
        raw.execute(f"PRAGMA user_version = {FORMAT + 1}")
    with pytest.raises(EdgeflError, match="Upgrade edgefl"):
        Database(path)


def test_only_the_owner_can_read_it(path):
    assert path.stat().st_mode & 0o077 == 0


def test_pruning_keeps_later_records_and_other_kinds(path):
    with closing(Database(path)) as database:
        for number in range(5):
            database.put("step", number, number)
        database.delete("step", before=3)
        assert database.all("step", int) == {3: 3, 4: 4}
        assert database.get("note", str)
