from random import Random

from edgefl.job.file import load_job
from edgefl.methods import method_of
from edgefl.methods.pooled_experts.coordinator import PooledCoordinator, Pooling, SavePlacement
from edgefl.methods.pooled_experts.placement import MB, Footprint
from edgefl.methods.pooled_experts.records import Pool, TurnReport, pack
from edgefl.methods.pooled_experts.round import PooledRollout
from edgefl.rounds.gateway_state import (
    Commit,
    GatewayState,
    JobProgress,
    PeerTraffic,
    Releases,
    Send,
)
from edgefl.wire.keys import Identity, unpack
from edgefl.wire.messages import Notice, Status, Update, Version
from edgefl_models.weights import weights_sha256

KEYS = Identity.generate().public


class Scene:
    """Eight experts of 10 MB. The devices that are `alive` answer when they are asked."""

    def __init__(self, memory_mb=1000, placement=None):
        job = load_job(None, ["method=pooled-experts", "model.name=moe", "round.min_devices=3"])
        strategy, self.now, self.actions, self.notices = method_of(job).strategy(None), 0.0, [], {}
        weights, self.alive = strategy.first_weights(), {}
        state = GatewayState(JobProgress(Version(0, weights_sha256(weights))), weights, {})
        self.rules = PooledCoordinator(
            *(job, strategy, state, PooledRollout(job, Releases(), None, 0), None, 0, Random(0)),
            pooling=Pooling(Footprint(2, 4, 0, 10 * MB, 0), placement, lambda name: KEYS),
        )
        for name in "abc":
            self.arrive(name, memory_mb)

    def arrive(self, name, memory_mb):
        self.alive[name] = memory_mb
        status = Status("idle", 50, self.rules.version, memory_limit_mb=memory_mb)
        self.take(self.rules.on_message(name, status, self.now))

    def take(self, actions):
        self.actions += actions
        notices = [a for a in actions if isinstance(a, Send) and isinstance(a.message, Notice)]
        self.notices.update(notices)
        for name, notice in notices:
            if notice.ask and name in self.alive:
                self.arrive(name, self.alive[name])

    def wait(self, seconds):
        for _ in range(seconds):
            self.now += 1
            self.take(self.rules.on_tick(self.now))

    def report(self, name, silent=()):
        payload = pack(TurnReport(1, bytes(32), 1, 1000, silent))
        update = Update(name.encode(), self.rules.version, 50, 1.0, payload)
        self.take(self.rules.on_message(name, update, self.now))

    def of_kind(self, kind):
        return [action for action in self.actions if isinstance(action, kind)]

    def called(self):
        return [name for name in self.alive if self.notices[name].call]

    def pool(self, name):
        return unpack(self.notices[name].request, Pool)


def test_devices_are_called_one_at_a_time_and_the_round_counts_their_traffic():
    scene = Scene()
    for name in "abc":
        assert (scene.called(), scene.of_kind(Commit)) == ([name], [])
        scene.report(name)
    assert [commit.devices for commit in scene.of_kind(Commit)] == [("a", "b", "c")]
    assert (scene.of_kind(PeerTraffic), len(scene.of_kind(SavePlacement))) == ([(3000,)], 1)


def test_a_job_waits_for_room_and_says_so():
    scene = Scene(memory_mb=25)
    assert "room for 6 of 8 experts" in scene.rules.waiting_for
    assert scene.rules.round is None
    scene.arrive("d", 25)
    assert (scene.pool("a").hosts, scene.rules.waiting_for) == (set("abcd"), "")


def test_a_placement_stands_after_a_restart():
    scene = Scene(placement=(("b",) * 4, ("gone",) * 4))
    assert (scene.pool("a").hosts, scene.of_kind(SavePlacement)) == ({"b", "gone"}, [])


def test_a_silent_device_loses_its_turn_and_a_slow_one_keeps_it():
    scene = Scene()
    scene.wait(100)
    assert scene.called() == ["a"]
    del scene.alive["a"]
    scene.wait(35)
    assert (scene.called(), scene.pool("b").present) == (["b"], {"b", "c"})


def test_a_host_reported_silent_is_left_out_until_it_answers():
    scene = Scene()
    del scene.alive["c"]
    scene.report("a", silent=("b", "c", "nobody"))
    assert (scene.called(), scene.pool("b").present) == (["b"], {"a", "b"})
    scene.report("b")
    scene.wait(6)
    assert [commit.devices for commit in scene.of_kind(Commit)] == [("a", "b")]
    scene.arrive("c", 1000)
    assert scene.pool("a").present == {"a", "b", "c"}
