"""A fleet in which each party runs the install of its choice."""

import json
from contextlib import ExitStack

from deployment import TINY_JOB, wait_for, write_rows
from edgefl.harness.brokers import Broker
from edgefl.harness.faults import Faults
from edgefl.harness.faulty_link import FaultyLink
from edgefl.harness.processes import Child

GATEWAY = "gateway"
ROUNDS = 6


class MixedFleet(ExitStack):
    """A party's folder is opened only by the install that last ran it, at first the released."""

    def __init__(self, folder, broker_kind, released, devices):
        super().__init__()
        folder.mkdir(exist_ok=True)
        self.folder, self.released, self.devices = folder, released, devices
        self.gateway, self.job = folder / GATEWAY, folder / "job.toml"
        self.installs = dict.fromkeys([GATEWAY, *devices], released)
        self.children = {}
        self.job.write_text(f"{TINY_JOB}\n[privacy]\nsecure_sum = false\n")
        self.sample = write_rows(folder / "sample.csv", 60, seed=0)
        for name in devices:
            write_rows(folder / f"{name}.csv", 90, seed=name)
        self.link = self.enter_context(FaultyLink(self.enter_context(Broker(broker_kind)).url))

    def run(self, name, command, *arguments):
        """One command on a party's folder."""
        program = GATEWAY if name == GATEWAY else "device"
        return self.installs[name].run(program, command, self.folder / name, *arguments)

    def status(self, name=GATEWAY):
        return json.loads(self.run(name, "status", "--json"))

    def job_options(self, *settings):
        return "--job", self.job, "--sample", self.sample, *(f"--set={each}" for each in settings)

    def init(self, *settings):
        usual = f"rounds={ROUNDS}", "train.steps=3", f"round.min_devices={len(self.devices)}"
        self.run(GATEWAY, "init", "--broker", self.link.url, *self.job_options(*usual, *settings))

    def invite(self):
        self.run(GATEWAY, "invite", *self.devices, "--out", self.folder)

    def start(self, name, *options):
        own = self.folder / name
        if name == GATEWAY:
            command = ["gateway", "run", own]
        else:
            command = ["device", "run", own, "--threads=1"]
            command += [f"--token-file={own}.token", f"--data={own}.csv"]
        arguments = [*self.installs[name].edgefl, *map(str, command), *options]
        self.children[name] = self.enter_context(Child(arguments, log=own.with_suffix(".log")))

    def allow(self, *grants):
        """The upgrade step for a new job, on the devices that have been upgraded."""
        for name in self.devices:
            if self.installs[name] is not self.released:
                self.run(name, "allow", *grants)

    def start_all(self, *device_options):
        self.start(GATEWAY)
        for name in self.devices:
            self.start(name, *device_options)

    def begin(self, *device_options):
        """Runs the released code until a round is committed, and then stops the gateway."""
        # The link runs in this process, so the job cannot race to its end while the test waits.
        self.link.faults = Faults(delay_s=0.05)
        self.start_all(*device_options)
        self.wait_for_log(GATEWAY, "round 1 of")
        self.children[GATEWAY].kill()
        self.link.faults = Faults()
        status = self.status()
        assert 0 < status["round"] < status["rounds"]

    def switch(self, name, install, *options):
        """Stops a party, and starts it on the same folder under an install."""
        self.children[name].stop()
        self.installs[name] = install
        self.start(name, *options)

    def wait_for(self, condition):
        def holds():
            for child in self.children.values():
                assert child.process.poll() is None, f"{child.log.name}: {child.last_words(30)}"
            return condition()

        return wait_for(holds)

    def wait_for_log(self, name, words):
        self.wait_for(lambda: words in self.children[name].log.read_text())

    def wait_until_done(self):
        """The status of each party, the gateway's first, once all have ended the present job."""
        job = self.status()["job"]

        def ended(name):
            status = self.status(name)
            return status["done"] and status["job"] == job and status

        return [self.wait_for(lambda name=name: ended(name)) for name in self.installs]

    def agreed_weights(self):
        """Waits until all serve the last round, and every round has counted every device."""
        gateway, *_ = parties = self.wait_until_done()
        weights = gateway["weights_sha256"]
        counted = [record["devices"] for record in gateway["history"]]
        assert counted == [len(self.devices)] * gateway["rounds"], counted
        assert {party["release_round"] for party in parties} == {gateway["rounds"]}, parties
        assert {party["weights_sha256"] for party in parties} == {weights}, parties
        return weights
