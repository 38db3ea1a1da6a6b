"""The manual's example package, installed by pip. This process never has it on its path."""

import json
import math
import os
import shutil
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pytest

from deployment import TINY_JOB, fail, in_process, succeed, wait_for
from edgefl_gateway.store import GatewayStore
from edgefl_models.package import ModelPackage
from edgefl_models.spec import WEIGHTS_FILE
from edgefl_models.weights_file import read_weights

EXAMPLE = Path(__file__).parents[2] / "docs/examples/plugin"
NAMES = "car", "van", "bare"
TWO_DEVICES = "round.min_devices=2", "round.quorum=2"
FRAMES_AS_TEXT = "rounds=1", "data.inputs=frame", "data.target=state", "data.max_tokens=8"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """`with installed():` gives the package to the processes that start in the block."""
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(EXAMPLE, folder / "source")  # a build leaves files in its source
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index"]
    subprocess.run([*pip, "--no-build-isolation", "--target", folder / "site", source], check=True)

    @contextmanager
    def block():
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTHONPATH", str(folder / "site"), prepend=os.pathsep)
            yield

    return block


def write_frames(path):
    script = [sys.executable, EXAMPLE / "make_frames.py", path.stem]
    path.write_bytes(subprocess.check_output(script))
    return path


def without_torch(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "edgefl", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert " edgefl.cli\n" in done.stderr and " torch\n" not in done.stderr
    return done.stdout


def check_only_attention_stayed_frozen(bundle):
    package = ModelPackage(bundle)
    first = package.initial_weights(seed=0)
    final = read_weights(bundle / WEIGHTS_FILE, package.spec.parameters)
    # A bundle rounds to 8 bits, by at most 1/254 of a tensor's largest value.
    still = {n for n in first if np.abs(final[n] - first[n]).max() <= np.abs(first[n]).max() / 250}
    assert still == {name for name in first if ".attention." in name} != set()


def test_a_fleet_learns_by_three_plugins_and_a_device_without_them_keeps_serving(
    deployment, installed, tmp_path
):
    gateway, bare = deployment.gateway, deployment.device("bare")
    for name in ("sample", "validation", *NAMES):
        write_frames(tmp_path / f"{name}.csv")
    # In a spelling that no device trains on, so only the frames' bytes can give the answers.
    rows = [line.split(",") for line in (tmp_path / "validation.csv").read_text().splitlines()[1:]]
    questions = tmp_path / "questions.csv"
    questions.write_text("\n".join(["frame", *(f.replace(" ", "").upper() for f, _ in rows), ""]))

    def gateway_status():
        with installed():
            return json.loads(succeed("gateway", "status", gateway, "--json"))

    def bare_at_gateway():
        return next(each for each in gateway_status()["devices"] if each["name"] == "bare")

    deployment.init(*FRAMES_AS_TEXT, *TWO_DEVICES)
    with installed():
        deployment.start_gateway()
        for name in NAMES:
            deployment.enrol(name)
        deployment.start_device("car")
        deployment.start_device("van")
    lacking = deployment.start_device("bare", trains=False)
    wait_for(lambda: deployment.status("bare")["release"] == 1)
    earlier_answers = in_process("device", "predict", bare, questions, "--json")

    new_job = ["gateway", "new-job", gateway, "--job", EXAMPLE / "job.toml"]
    new_job += ["--sample", deployment.sample, "--validate", tmp_path / "validation.csv"]
    with installed():
        succeed(*new_job, *(f"--set={setting}" for setting in TWO_DEVICES))
    wait_for(lambda: deployment.status("car")["release"] == 2)
    wait_for(lambda: deployment.status("bare")["state"] == "needs-upgrade")
    wait_for(lambda: bare_at_gateway()["state"] == "needs-upgrade")
    for view in (deployment.status("bare"), bare_at_gateway()):
        assert "codec:sign, method:partial, modality:hex" in view["problem"]
    assert deployment.status("bare")["release"] == 1
    assert {each["name"]: each["release"] for each in deployment.status()["devices"]}["bare"] == 1
    assert in_process("device", "predict", bare, questions, "--json") == earlier_answers
    assert lacking.process.poll() is None

    lacking.stop()
    with installed():
        without_torch("device", "run", bare, "--until-done")
        assert deployment.status("bare")["release"] == 2
        deployment.start_device("bare")
        succeed("gateway", "revoke", gateway, "van")  # so a quorum now needs the upgraded device
        succeed("gateway", "extend", gateway, 2)
    left = "car", "bare"
    wait_for(lambda: all(deployment.status(name)["release_round"] == 10 for name in left))
    status = gateway_status()
    assert [record["devices"] for record in status["history"]] == [2] * 10
    assert status["history"][-1]["score"] > 0.9  # chance is a third
    assert {deployment.status(n)["weights_sha256"] for n in left} == {status["weights_sha256"]}

    with installed():
        answers = without_torch("device", "predict", bare, questions, "--json").splitlines()
    predicted = [json.loads(answer)["prediction"] for answer in answers]
    assert sum(each == state for each, (_, state) in zip(predicted, rows, strict=True)) > 540
    assert 'data.modality is "hex"' in fail("device", "predict", bare, questions)

    bundle = Path(deployment.status("bare")["bundle"])
    check_only_attention_stayed_frozen(bundle)
    shapes = ModelPackage(bundle).shapes
    assert shapes["backbone.numbers.weight"][0] == 8 * 6  # the bits of hex.max_bytes
    sent = sum(math.prod(shape) for name, shape in shapes.items() if ".attention." not in name)
    with closing((store := GatewayStore(gateway)).database):
        # A bit for each value that is not frozen, and a float32 for each sign.block of them.
        assert len(store.step(10).payload) == math.ceil(sent / 8) + 4 * math.ceil(sent / 64)


@pytest.mark.slow
def test_the_example_runs_in_a_simulation(installed, tmp_path):
    frames, out = write_frames(tmp_path / "frames.csv"), tmp_path / "out"
    with installed():
        succeed("simulate", EXAMPLE / "job.toml", "--train", frames, "--out", out)
    report = json.loads((out / "report.json").read_text())
    assert min(report["score"], report["onnx_score"]) > 0.9
    assert {device["weights_sha256"] for device in report["devices"]} == {report["weights_sha256"]}
    assert report["job"]["sign"] == {"block": 64}
    check_only_attention_stayed_frozen(out / "model")


@pytest.mark.slow
def test_fedprox_fedadam_and_fedyogi_each_learn_weights_of_their_own(rows_file, tmp_path):
    job, out = tmp_path / "job.toml", tmp_path / "out"
    job.write_text(TINY_JOB + "[simulate]\ndevices = 2\nworkers = 1\n")
    hashes = set()
    for setting in (
        "train.update=plain",
        "train.update=fedprox",
        "aggregate.optimizer=adam",
        "aggregate.optimizer=yogi",
    ):
        options = "--train", rows_file, "--out", out, "--set", "rounds=12", "--set", setting
        in_process("simulate", job, *options)
        report = json.loads((out / "report.json").read_text())
        assert report["score"] > 0.9, setting
        hashes.add(report["weights_sha256"])
    assert len(hashes) == 4
