"""Packs a small fleet's folders as this version stores them. Their keys guard nothing.

Run it once for each new stored format, and keep every earlier archive:

    PYTHONPATH=tests python tests/stored/make_fixture.py tests/stored/format-2.tar.xz
"""

import json
import random
import sys
import tarfile
import tempfile
from pathlib import Path

from deployment import Deployment, finish, passphrase_option, succeed
from edgefl.harness.brokers import Broker

PORT = 18830  # the folders keep their broker's address, so it cannot be a free port of the day
JOB = """
rounds = 2
data = { task = "classify", inputs = ["text"], target = "label" }
model = { name = "moe", width = 8, layers = 1, heads = 2, experts = 2 }
train = { steps = 20, batch = 16, lr = 0.02 }
round = { min_devices = 1, release_every = 1 }
release = { margin = 1.0 }
"""
THINGS = {"light": ("lamp", "bulb"), "heat": ("boiler", "stove"), "music": ("radio", "song")}


def write_commands(path, seed):
    draw = random.Random(seed)
    rows = [
        f"{draw.choice(['start', 'stop', 'check'])} the {draw.choice(things)},{label}"
        for label, things in THINGS.items()
        for _ in range(20)
    ]
    path.write_text("\n".join(["text,label", *rows]) + "\n")


def unowned(member):
    member.uname = member.gname = ""
    return member


def pack(archive, folder):
    broker = Broker()
    broker.port = PORT
    with broker, Deployment(folder, broker.url) as fleet:
        write_commands(fleet.sample, seed=0)
        write_commands(folder / "pi.csv", seed=1)
        fleet.init(job=JOB, options=["--validate", fleet.sample])
        gateway = fleet.start_gateway("--until-done")
        fleet.enrol("pi")
        finish(fleet.start_device("pi", "--until-done"))
        finish(gateway)
        succeed("gateway", "export", fleet.gateway, folder / "bundle")
        succeed(
            "gateway", "backup", fleet.gateway, folder / "backup.zip", passphrase_option(folder)
        )
        seen = {
            "gateway": fleet.status(),
            "device": fleet.status("pi") | {"bundle": None},
            "answers": succeed("predict", folder / "bundle", fleet.sample, "--json"),
        }
    (folder / "seen.json").write_text(json.dumps(seen))
    with tarfile.open(archive, "w:xz") as packed:
        for path in sorted(folder.iterdir()):
            if path.suffix != ".log":
                packed.add(path, path.name, filter=unowned)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        pack(Path(sys.argv[1]), Path(scratch))
