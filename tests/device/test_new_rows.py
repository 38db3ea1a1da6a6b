"""A job that runs for good hears of new rows, also where the data does not grow."""

import csv
import shutil

import pytest

from deployment import patched, wait_for, write_rows
from edgefl_device.new_rows import mark_files, new_examples
from edgefl_device.serving.row_folder import RowFolder


def lines(first, count):
    return "".join(f"{number},1\n" for number in range(first, first + count))


def append(log):
    with log.open("a") as file:
        file.write(lines(100, 30))


def rotate(log):
    log.rename(log.with_suffix(".csv.1"))
    log.write_text(lines(100, 30))


def save_again(log):
    shutil.copy(log, copy := log.with_name("copy"))
    append(copy)
    copy.replace(log)


@pytest.mark.parametrize(
    ("change", "rows", "new"),
    [
        (lambda log: log.touch(), 100, 0),
        (append, 130, 30),
        (rotate, 130, 30),
        (save_again, 130, 30),
        (lambda log: log.write_text(lines(500, 100)), 100, 100),
    ],
)
def test_only_rows_beyond_the_last_training_are_new(tmp_path, change, rows, new):
    (log := tmp_path / "log.csv").write_text(lines(0, 100))
    marks, _ = mark_files([log], ())
    change(log)
    assert new_examples(rows, mark_files(tmp_path.iterdir(), marks)[1]) == new


@pytest.mark.slow
def test_device_at_its_cap_opens_a_round_for_each_batch_though_it_was_off(deployment, tmp_path):
    deployment.init("rounds=1", "round.new_rows=90", "privacy.secure_sum=false")
    deployment.start_gateway()
    deployment.enrol("a")
    folder = RowFolder(tmp_path / "rows", max_bytes=5000)

    def post(seed):
        with write_rows(tmp_path / "batch.csv", 90, seed).open() as file:
            folder.append(list(csv.DictReader(file)))

    def start():
        eager = patched("edgefl_device.member.LOOK_AGAIN_AFTER_S", 0.2)
        command = "device", "run", deployment.device("a"), "--data", folder.folder, "--threads", 1
        return deployment.start_after(eager, "a", *command)

    def rests_after(number):
        status = deployment.status()
        return status["round"] == number and "new rows" in status["waiting_for"]

    post(1)
    with start() as device:
        wait_for(lambda: rests_after(1))
        post(2)
        wait_for(lambda: rests_after(2))
        device.stop()
    post(3)
    start()
    wait_for(lambda: rests_after(3))
    wait_for(lambda: deployment.status("a")["rows"] == 90, 30)
    assert "round 3 of 1" not in (deployment.folder / "gateway.log").read_text()
