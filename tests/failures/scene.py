"""A deployment whose device trains only when the test lets it, so a fault hits a known phase."""

import shutil
from contextlib import closing

from msgspec import structs

from deployment import Deployment, wait_for
from edgefl.job.tables import RoundSettings
from edgefl_gateway.records import BrokerRecord
from edgefl_gateway.store import GatewayStore

ROUNDS = 6

_GATE = """
import time
from pathlib import Path
from edgefl_models.training.trainer import Trainer

train = Trainer.train

def train_when_allowed(*arguments, progress, **options):
    while not Path({gate!r}, str(round(progress * {rounds}) + 1)).exists():
        time.sleep(0.02)
    return train(*arguments, progress=progress, **options)

Trainer.train = train_when_allowed
"""


class Scene(Deployment):
    def found(self, template, rounds=ROUNDS, **settings):
        """As `init`, without building the same package again. Starts the gateway."""
        shutil.copytree(template, self.gateway)
        store, self.rounds = GatewayStore(self.gateway), rounds
        with closing(store.database):
            setup, assignment = store.setup(), store.assignment()
            settings = RoundSettings(**{"min_devices": 1, "release_every": 2} | settings)
            job = structs.replace(assignment.job, rounds=rounds, round=settings)
            store.save_job(job)
            store.database.put(
                "setup", structs.replace(setup, broker=BrokerRecord(self.broker_url))
            )
        return self.start_gateway()

    def start_gated(self, name, *options, prelude="", **child_options):
        gate = _GATE.format(gate=str(self.folder / f"{name}-gate"), rounds=self.rounds)
        command = "device", "run", self.device(name), "--data", self.data(name), "--threads", 1
        return self.start_after(gate + prelude, name, *command, *options, **child_options)

    def allow(self, name, last_round=None):
        for number in range(1, (last_round or self.rounds) + 1):
            (self.folder / f"{name}-gate" / str(number)).mkdir(parents=True, exist_ok=True)

    def train_until(self, name, last_round):
        """Leaves the device in the next round's training."""
        self.allow(name, last_round)
        wait_for(lambda: f"training for round {last_round + 1}\n" in self.log(name))

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def final_weights(self, *names):
        """Waits until these devices serve the last release, which holds the gateway's weights."""
        wait_for(lambda: all(self.status(name)["done"] for name in names))
        gateway = self.status()
        for device in map(self.status, names):
            assert device["release_round"] == gateway["round"] == gateway["rounds"]
            assert device["weights_sha256"] == gateway["weights_sha256"]
        return gateway["weights_sha256"]
