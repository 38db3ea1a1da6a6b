import pytest

from deployment import succeed, wait_for


def test_status_says_who_is_missing_when_too_few_are_present(scene, template):
    scene.found(template, min_devices=3)
    scene.enrol("a")
    scene.enrol("b")
    scene.invite("c")
    scene.start_device("a")
    wait_for(lambda: scene.status()["present"] == 1)
    shown = succeed("gateway", "status", scene.gateway)
    assert "round 0 of" in shown and "1 present, 3 needed" in shown and "Missing: b, c" in shown


@pytest.mark.slow
def test_rounds_close_at_their_deadline_without_a_device_that_never_answers(scene, template):
    scene.found(template, rounds=4, min_devices=2, quorum=1, deadline_s=0.5)
    for name in ("a", "stuck"):
        scene.enrol(name)
    scene.start_device("a")
    scene.start_gated("stuck")
    weights = scene.final_weights("a", "stuck")
    history = scene.status()["history"]
    assert [record["devices"] for record in history] == [1] * 4
    assert history[0]["seconds"] >= 0.5

    residuals = set((scene.device("stuck") / "tensors").iterdir())
    scene.allow("stuck")
    wait_for(lambda: set((scene.device("stuck") / "tensors").iterdir()) - residuals)
    wait_for(lambda: scene.status("stuck")["state"] == "idle")
    wait_for(lambda: not scene.status("stuck")["pending"])
    assert scene.status()["weights_sha256"] == weights


@pytest.mark.slow
def test_returning_device_catches_up_by_steps_or_by_a_snapshot(scene, template):
    scene.found(template, rounds=70, release_every=100, quorum=1)
    for name in ("a", "away"):
        scene.enrol(name)
    scene.start_gated("a")
    scene.train_until("a", 2)
    with scene.start_device("away", trains=False):
        wait_for(lambda: scene.status("away")["round"] == 2)
    assert "snapshot" not in scene.log("away")
    scene.allow("a")
    scene.final_weights("a")
    scene.start_device("away", trains=False)
    scene.final_weights("away")
    assert "took a snapshot of round 70" in scene.log("away")
