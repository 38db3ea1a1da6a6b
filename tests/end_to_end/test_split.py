import json
from contextlib import closing

import pytest

from application import Server
from bad_link import fleet_over_a_bad_link
from deployment import TINY_JOB, fail, succeed, wait_for, write_rows
from edgefl import Device
from edgefl.job.file import load_job
from edgefl.methods.split.defences import make_defence
from edgefl.methods.split.model.joined import InProcessSplit
from edgefl.methods.split.settings import SplitSettings
from edgefl.transport.address import parse_address
from edgefl.transport.connection import Connection
from edgefl_device.accounts import set_ceiling
from edgefl_device.doctor.trials import TrialSpec, try_training
from edgefl_device.releases import open_release
from edgefl_device.store import DeviceStore
from edgefl_models import Predictor
from edgefl_models.errors import EdgeflError
from edgefl_models.package import load_examples
from edgefl_models.weights import weights_sha256
from split_scene import SplitScene

LANGUAGE_JOB = """
method = "split"
rounds = 3
data = { task = "causal-lm", max_tokens = 16 }
model = { width = 32, layers = 2, heads = 2 }
train = { steps = 25, batch = 8, lr = 0.01 }
round = { min_devices = 1 }
split = { patience_s = 5 }
"""


def test_over_a_bad_link_a_defended_fleet_learns_the_very_bits_of_one_process(tmp_path, broker):
    (tmp_path / "job.toml").write_text(TINY_JOB)
    settings = (
        "method=split rounds=2 train.steps=3 train.bits=32 round.min_devices=2 simulate.workers=1 "
        "split.schedule=sequential split.defence=sparsify split.strength=0.5 split.patience_s=200"
    )
    job = load_job(tmp_path / "job.toml", settings.split())
    data = {name: write_rows(tmp_path / f"{name}.csv", 60, name) for name in "ab"}
    with fleet_over_a_bad_link(tmp_path, job, broker, data, "edgefl/+/up/+/call") as (fleet, seen):
        wait_for(lambda: (fleet.poll(), fleet.done)[1], 240)
        (bundle,) = (fleet.device_folder("a") / "releases").iterdir()
        predictor = open_release(bundle, 1)
        answers = list(predictor.predict_file(data["a"]))
        with closing(DeviceStore(fleet.device_folder("a")).database) as database:
            set_ceiling(database, 3.0, None)
        with pytest.raises(EdgeflError, match="privacy ceiling"):
            predictor.predict([{"x": 1, "y": 1}])
        fleet.wait()
        with closing(DeviceStore(fleet.device_folder("a")).database) as database:
            set_ceiling(database, float("inf"), None)
        (owner := Device(fleet.device_folder("a"))).allow("activations", revoke=True)
        with pytest.raises(EdgeflError, match=f"device allow {owner.folder} activations"):
            predictor.predict([{"x": 1, "y": 1}])

    package, (model,) = fleet.package, fleet.final_models()
    scene = SplitScene(
        job, package, {name: load_examples(package, path) for name, path in data.items()}
    )
    assert weights_sha256(model) == scene.play(2)
    assert len(seen) > 30 and not any(b"Forward" in packet for _, packet in seen)
    counted = sum(fleet.records[number]["up_bytes"] for number in (1, 2))
    assert counted > 0.8 * sum(len(packet) for _, packet in seen)

    trial = try_training(
        TrialSpec(
            "training",
            package=str(fleet.device_folder("a") / "kit"),
            job=json.dumps(job.to_table()),
        )
    )
    assert trial.state == "ok" and "this device's part" in trial.detail

    joined = InProcessSplit(package, SplitSettings.of(job).cut)
    joined.load(model)
    table, confidences = package.task.read(data["a"]), {}
    for defence, strength in (("none", None), ("sparsify", 0.5)):
        joined.device.guard = make_defence(defence, strength, joined.device)
        confidences[defence] = [
            a["confidence"] for a in package.task.predict(joined.relay(), table)
        ]
    served = pytest.approx([answer["confidence"] for answer in answers], abs=1e-4)
    assert confidences["sparsify"] == served and confidences["none"] != served


@pytest.mark.slow
def test_a_device_trains_past_a_gateways_crash_and_generates_through_it(deployment):
    fleet, calls = deployment, []
    fleet.sample = fleet.folder / "sample.txt"
    fleet.sample.write_text("the pump is on and the fan is off\n" * 200)
    fleet.init(job=LANGUAGE_JOB)
    token, watch = fleet.folder / "token", ["edgefl/+/down/a/call"]
    token.write_text(fleet.invite("a"))
    with closing(
        Connection(parse_address(fleet.broker_url), "", watch, lambda *_: calls.append(1))
    ):
        gateway = fleet.start_gateway()
        options = "--token-file", token, "--data", fleet.sample, "--threads", 1
        fleet.start_device("a", *options, "--memory-limit-mb", 2000, trains=False)
        wait_for(lambda: len(calls) > 30)
        gateway.kill()
    gateway = fleet.start_gateway()
    wait_for(lambda: fleet.status("a")["done"])
    assert fleet.status("a")["weights_sha256"] == fleet.status()["weights_sha256"]
    held = [file.read_bytes() for file in fleet.device("a").rglob("*") if file.is_file()]
    assert any(b"blocks.0." in each for each in held)
    assert not any(b"blocks.1." in each for each in held)

    whole, parts, prompts = (fleet.folder / name for name in ("whole", "parts", "prompts.txt"))
    prompts.write_text("the pump is\n")
    succeed("gateway", "export", fleet.gateway, whole)
    (expected,) = Predictor(whole).predict_file(prompts)
    assert expected["prediction"].startswith(" on and the fan")
    assert (
        json.loads(succeed("device", "predict", fleet.device("a"), prompts, "--json")) == expected
    )
    succeed("gateway", "export", fleet.gateway, parts, "--parts")
    graphs = sorted(str(file.relative_to(parts)) for file in parts.rglob("*.onnx"))
    assert graphs == ["device/head.onnx", "device/tail.onnx", "gateway/body.onnx"]
    assert "only a part" in fail("predict", parts / "device", prompts)

    with Server(fleet.device("a")) as server:
        assert server.post("/predict", [{"text": "the pump is"}])[1]["predictions"] == [expected]
        gateway.stop()
        status, body = server.post("/predict", [{"text": "the pump is"}])
        assert status == 503 and "did not answer" in body["error"]
