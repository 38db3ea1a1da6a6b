"""What a gateway holds in confidence reaches no device, no other user and no network."""

import random
import threading
import zipfile

import pytest

from deployment import PASSPHRASE, in_process
from edgefl import Device, EdgeflError, Gateway
from edgefl.transport.address import parse_address
from edgefl.wire.invitation import Invitation, read_token, write_token
from edgefl_models.package import ModelPackage

NOWHERE = "mqtt://127.0.0.1:1"
SMALL = {"model": {"width": 8, "layers": 1, "heads": 2}}
TEXT = {"task": "classify", "inputs": ["text"], "target": "label", "max_tokens": 64}
TABLE = {"task": "classify", "inputs": ["dose", "ward"], "target": "label", "categories": ["ward"]}
NUMBER = {"task": "regress", "inputs": ["dose", "ward"], "target": "age", "categories": ["ward"]}
SERIES = [
    {"task": task, "inputs": ["dose", "age"], "window": 8} for task in ("anomaly", "forecast")
]
SERIES[1]["horizon"] = 2


def patients(path, name, size):
    draw = random.Random(name)
    rows = [
        f"{name} has a cough {draw.randrange(99)},{draw.gauss(size, 9):.2f},{name}{row % 3},"
        f"{draw.gauss(size, 5):.1f},{'ab'[row % 2]}\n"
        for row in range(60)
    ]
    path.write_text("text,dose,ward,age,label\n" + "".join(rows))
    return path


def made(folder, data=TEXT, broker=NOWHERE, **files):
    (gateway := Gateway(folder)).init(broker=broker, job=SMALL | {"data": data}, **files)
    return gateway


def sent_to_devices(gateway):
    with zipfile.ZipFile(gateway.folder / "job-1/kit.zip") as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def open_to_others(folder):
    return [path for path in (folder, *folder.rglob("*")) if path.stat().st_mode & 0o077]


@pytest.fixture
def rows(tmp_path):
    return patients(tmp_path / "rows.csv", "ingeborg", 500)


@pytest.mark.parametrize("data", [TEXT, TABLE, NUMBER, *SERIES], ids=lambda data: data["task"])
def test_other_validation_rows_give_devices_the_same_files(tmp_path, rows, data):
    other = patients(tmp_path / "other.csv", "bartholomew", 70)
    first, second = (made(tmp_path / file.stem, data, validate=file) for file in (rows, other))
    assert sent_to_devices(first) == sent_to_devices(second)
    labels = ModelPackage(first.folder / "job-1/kit").spec.labels
    assert labels == (("a", "b") if data["task"] == "classify" else ())


def test_the_sample_does_reach_devices(tmp_path, rows):
    assert b"ingeborg" in sent_to_devices(made(tmp_path / "fleet", sample=rows))["tokenizer.json"]


def test_folders_that_already_exist_become_their_owners_alone(tmp_path, rows):
    fleet, copy, pi = folders = [tmp_path / name for name in ("fleet", "copy", "pi")]
    for folder in folders:
        folder.mkdir()
        folder.chmod(0o755)
    gateway = made(fleet, validate=rows)
    assert (fleet / "job-1/validation.csv").exists() and not open_to_others(fleet)
    gateway.backup(tmp_path / "backup", passphrase=PASSPHRASE)
    Gateway(copy).restore(tmp_path / "backup", passphrase=PASSPHRASE)
    gateway.invite("pi", out=tmp_path / "tokens")
    (stop := threading.Event()).set()
    Device(pi).run(token_file=tmp_path / "tokens/pi.token", stop=stop)
    assert not open_to_others(tmp_path / "tokens") and not open_to_others(copy / "job-1")
    assert {folder.stat().st_mode & 0o777 for folder in folders} == {0o700}
    for mode, after in ((0o755, 0o700), (0o750, 0o750)):
        fleet.chmod(mode), pi.chmod(mode)
        gateway.run(stop=stop), Device(pi).run(stop=stop)
        assert {folder.stat().st_mode & 0o777 for folder in (fleet, pi)} == {after}


def test_the_gateways_login_comes_from_a_file_and_goes_into_no_token(tmp_path, rows):
    (own := tmp_path / "own.url").write_text("mqtts://boss:hunter-two@localhost:1\n")
    (theirs := tmp_path / "theirs.url").write_text("mqtts://pi:another@localhost:1\n")
    gateway = made(tmp_path / "fleet", broker=str(own), validate=rows)
    with pytest.raises(EdgeflError, match="--broker FILE") as refusal:
        gateway.invite("pi")
    token = in_process("gateway", "invite", gateway.folder, "pi", "--broker", theirs)
    assert parse_address(read_token(token).broker).password == "another"
    shown = read_token(token), refusal.value, gateway.status(), [*gateway.log()]
    assert "hunter-two" not in repr(shown)


def test_no_command_takes_a_password_that_would_travel_in_the_clear(tmp_path, rows, monkeypatch):
    monkeypatch.delattr("edgefl.transport.connection.Connection._connect")  # none may even try
    url, gateway = "mqtt://pi:hunter-two@broker.invalid", made(tmp_path / "fleet", validate=rows)
    token = write_token(Invitation("fleet-a", "pi", url, bytes(32), bytes(32)))
    (token_file := tmp_path / "token").write_text(token)
    for command in (
        ("gateway", "init", tmp_path / "new", "--root", token, "--broker", url),
        ("gateway", "init", tmp_path / "new", "--root", token, "--broker", NOWHERE),
        ("gateway", "invite", gateway.folder, "pi", "--broker", url),
        ("gateway", "restore", tmp_path / "new", rows, "--broker", url),
        ("device", "enrol", tmp_path / "new", token),
        ("device", "run", tmp_path / "new", "--token-file", token_file),
        ("broker", "check", url),
        ("simulate", "--broker", url, "--out", tmp_path / "new"),
    ):
        with pytest.raises(EdgeflError, match="in the clear") as refusal:
            in_process(*command)
        assert "hunter-two" not in str(refusal.value) and not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    "url", ["mqtts://u:hunter/two@host", "mqtts://u:[hunter]@host", "u:hunter@x"]
)
def test_a_malformed_address_does_not_show_its_password(url):
    with pytest.raises(EdgeflError, match="not a broker address") as refusal:
        parse_address(url)
    assert "hunter" not in str(refusal.value)
