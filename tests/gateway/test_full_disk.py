"""A gateway whose own disk cannot be written: a small tmpfs in the test's own mount namespace."""

import subprocess
import sys

import pytest

from deployment import PASSPHRASE, Deployment, passphrase_option
from edgefl import Gateway


@pytest.fixture(scope="module", params=["stopped", "killed"])
def fleet(request, tmp_path_factory):
    """After a kill, the invitation is only in the database's log."""
    if subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs a mount namespace")
    with Deployment(tmp_path_factory.mktemp("fleet"), "mqtt://127.0.0.1:1") as fleet:
        fleet.init()
        if request.param == "stopped":
            fleet.invite("a")
        else:
            source = (
                "import os, pathlib, sys, edgefl; from edgefl_gateway.store import GatewayStore\n"
                "held = GatewayStore(pathlib.Path(sys.argv[1])); held.setup()\n"
                "edgefl.Gateway(sys.argv[1]).invite('a'); os._exit(0)"
            )
            subprocess.run([sys.executable, "-c", source, fleet.gateway], check=True)
            assert (fleet.gateway / "gateway.db-wal").stat().st_size
        yield fleet


def back_up(fleet, disk, spoil, target):
    disk.mkdir()
    script = f'mount -t tmpfs -o size=4m none $0 && cp -a {fleet.gateway}/. $0; {spoil}; exec "$@"'
    backup = "-m", "edgefl", "gateway", "backup", disk, target, passphrase_option(fleet.folder)
    command = ["unshare", "-rm", "sh", "-c", script, disk, sys.executable, *backup]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("spoil", ["cat /dev/zero > $0/filler", "mount -o remount,ro $0"])
def test_backup_to_another_disk_holds_the_last_commit(fleet, tmp_path, spoil):
    done = back_up(fleet, tmp_path / "disk", spoil, backup := tmp_path / "backup")
    assert done.returncode == 0, done.stderr
    assert {path.name for path in tmp_path.iterdir()} == {"disk", "backup"}
    (restored := Gateway(tmp_path / "restored")).restore(backup, passphrase=PASSPHRASE)
    assert [device["name"] for device in restored.status()["devices"]] == ["a"]


@pytest.mark.slow
def test_backup_to_the_full_disk_itself_names_the_cause(fleet, tmp_path):
    disk = tmp_path / "disk"
    done = back_up(fleet, disk, "cat /dev/zero > $0/filler 2>&-", disk / "backup")
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert str(disk) in done.stderr and ("space" in done.stderr or "room" in done.stderr)
