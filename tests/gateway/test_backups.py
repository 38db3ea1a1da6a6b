"""A backup is unreadable without its passphrase, and whole or refused with it."""

import io
import os
import pty
import random
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

from deployment import PASSPHRASE, fail
from edgefl import Gateway
from edgefl.simulation.fleet import EDGEFL
from edgefl_gateway import backup_file, backups
from edgefl_gateway.backup_file import CHUNK_BYTES, MAGIC, decrypt, encrypting
from edgefl_gateway.store import GatewayStore
from edgefl_models.errors import EdgeflError

STORED = Path(__file__).parents[1] / "stored"
SEALED_CHUNK = CHUNK_BYTES + 16


@pytest.fixture
def gateway(tmp_path):
    with tarfile.open(min(STORED.glob("format-*.tar.xz"))) as packed:
        packed.extractall(tmp_path, filter="data")
    return Gateway(tmp_path / "gateway")


@pytest.fixture
def quick_key(monkeypatch):
    scrypt = backup_file.Scrypt
    monkeypatch.setattr(backup_file, "Scrypt", lambda salt, size, **_: scrypt(salt, size, 2, 1, 1))


def encrypted(content, path):
    with path.open("wb") as file, encrypting(file, "fleet-a", PASSPHRASE) as stream:
        stream.write(content[:7])
        stream.write(content[7:])
    return path


def decrypted(path):
    decrypt(path, PASSPHRASE, plain := io.BytesIO())
    return plain.getvalue()


@pytest.mark.parametrize("size", [0, 1, CHUNK_BYTES - 1, CHUNK_BYTES, 2 * CHUNK_BYTES + 1])
def test_any_length_comes_back(tmp_path, quick_key, size):
    content = random.Random(size).randbytes(size)
    assert decrypted(encrypted(content, tmp_path / "file")) == content


def test_a_changed_cut_longer_or_reordered_file_is_refused(tmp_path, quick_key):
    path = encrypted(random.Random(0).randbytes(2 * CHUNK_BYTES), tmp_path / "file")
    whole = path.read_bytes()
    first = len(whole) - 16 - 2 * SEALED_CHUNK
    second = first + SEALED_CHUNK
    places = [*range(len(MAGIC) + 1, first + 2), second, len(whole) - 1]
    spoilt = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in places]
    spoilt += [whole[:at] for at in (*places, len(whole) - 16)]
    spoilt += [whole + b"\0", whole[:first] + whole[second:-16] + whole[first:second] + whole[-16:]]
    for content in spoilt:
        path.write_bytes(content)
        with pytest.raises(EdgeflError, match="is damaged"):
            decrypted(path)
    path.write_bytes(MAGIC + b"\3" + whole[len(MAGIC) + 1 :])
    with pytest.raises(EdgeflError, match="format 3, from a newer edgefl"):
        decrypted(path)


def test_the_stored_format_still_decrypts():
    assert decrypted(STORED / "backup-format-2.bin") == b"what a backup holds"


def test_only_its_passphrase_restores_a_backup(gateway, tmp_path):
    file, copy = tmp_path / "backup.zip", Gateway(tmp_path / "copy")
    with pytest.raises(EdgeflError, match="12 characters"):
        gateway.backup(file, passphrase="short")
    gateway.backup(file, passphrase=PASSPHRASE)  # in place of the plain one
    assert b"gateway.db" not in file.read_bytes() and file.stat().st_mode & 0o077 == 0
    for wrong, words in ((None, "Give its passphrase"), (f"{PASSPHRASE}.", "passphrase is wrong")):
        with pytest.raises(EdgeflError, match=words):
            copy.restore(file, passphrase=wrong)
        assert not copy.folder.exists()
    copy.restore(file, passphrase=PASSPHRASE)
    roots = {GatewayStore(each.folder).setup().root.public for each in (gateway, copy)}
    assert len(roots) == 1 and copy.status()["weights_sha256"] == gateway.status()["weights_sha256"]


@pytest.mark.parametrize("full", [0, 1, 2, 3])
def test_keys_in_the_clear_never_lie_beside_the_backup(
    gateway, tmp_path, monkeypatch, quick_key, full
):
    stick, memory, temporary = (tmp_path / name for name in ("stick", "memory", "temporary"))
    for folder in (stick, memory, temporary):
        folder.mkdir()
    monkeypatch.setattr(backups, "IN_MEMORY", memory)
    monkeypatch.setenv("TMPDIR", str(temporary))
    freeze, used, places = backups._freeze, [], [gateway.folder, memory, temporary]
    monkeypatch.setattr(backups, "_freeze", lambda *a: used.append(a[1]) or freeze(*a))
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(
        shutil, "disk_usage", lambda at: usage._replace(free=0) if at in places[:full] else usage
    )
    if full == len(places):
        with pytest.raises(EdgeflError, match=r"no room.*TMPDIR"):
            gateway.backup(stick / "file", passphrase=PASSPHRASE)
        assert not used and not any(stick.iterdir())
    else:
        gateway.backup(stick / "file", passphrase=PASSPHRASE)
        assert used[0].parent == places[full] and not used[0].exists()


def test_the_command_asks_at_a_terminal_and_else_names_its_option(gateway, tmp_path):
    command = "gateway", "backup", gateway.folder, tmp_path / "file"
    assert "--passphrase-file" in fail(*command, stdin=subprocess.DEVNULL)
    keyboard, terminal = pty.openpty()
    with subprocess.Popen(
        [*EDGEFL, *command], stdin=terminal, stderr=terminal, start_new_session=True
    ) as child:
        shown = b""
        for prompt in (b"passphrase: ", b"more: "):
            while prompt not in shown:
                shown += os.read(keyboard, 999)
            os.write(keyboard, f"{PASSPHRASE}\n".encode())
    os.close(keyboard), os.close(terminal)
    assert child.returncode == 0 and PASSPHRASE.encode() not in shown
    Gateway(tmp_path / "copy").restore(tmp_path / "file", passphrase=PASSPHRASE)
