from collections import Counter
from functools import partial

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from benchmarks.pooled.exactness import differences
from deployment import write_rows
from edgefl.job.file import load_job
from edgefl.methods.pooled_experts import records
from edgefl.methods.pooled_experts.asking import Unanswered, ask, borrow_backbone
from edgefl.methods.pooled_experts.collecting import fetch_experts
from edgefl.methods.pooled_experts.host import Host
from edgefl.methods.pooled_experts.in_process import InProcessPool
from edgefl.methods.pooled_experts.model.assembly import assemble_bundle
from edgefl.methods.pooled_experts.model.layout import BackbonePackage
from edgefl.methods.pooled_experts.placement import MB, Footprint, place_experts
from edgefl.methods.pooled_experts.turn import Overtaken, Turn
from edgefl.training.packages import build_job_package
from edgefl.transport.calls.caller import Failure
from edgefl.wire.tensors import encode_matrix
from edgefl_models.bundle import write_bundle
from edgefl_models.errors import EdgeflError
from edgefl_models.package import load_examples
from edgefl_models.serving.sessions import Sessions
from edgefl_models.training.optimizer import load_weights
from edgefl_models.weights import weights_sha256
from edgefl_models.weights_file import lay_out

POOLED = "method=pooled-experts model.name=moe"
SMALL = "model.width=8 model.layers=2 model.heads=2 model.experts=6 train.steps=3 train.batch=8"
NAMES = ["a", "b", "c"]


def job_with(settings=""):
    return load_job(None, f"{POOLED} {SMALL} train.bits=32 train.lr=0.02 {settings}".split())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pooled")
    rows = write_rows(folder / "rows.csv", 60, seed=1)
    package = build_job_package(folder / "kit", job_with("data.target=side"), rows)
    return package, load_examples(package, rows)


def pool_of(model, settings=""):
    return InProcessPool(job_with(settings), model[0].folder, NAMES)


def take_turn(pool, model, overdue=False, short_of_memory=False):
    experts, trainer = pool.device("a")
    if short_of_memory:
        assert not trainer.runtime.checkpointing
        trainer.runtime.checkpointing = True
    turn = Turn("a", 1, experts, lambda: pool.pool, lambda: overdue)
    return turn, turn.take(trainer, pool.package.initial_weights(0), model[1], 0, 0).weights


def fail_once(pool, host, kind, outcome):
    """The host carries the request out, and its reply never comes. Returns what has yet to fail."""
    exchange, left = pool.exchange, [outcome]

    def failing(caller, requests):
        outcomes = exchange(caller, requests)
        if left and host in requests and isinstance(records.read_question(requests[host]), kind):
            outcomes[host] = left.pop()
        return outcomes

    pool.exchange = failing
    return left


def test_a_step_in_float32_has_the_loss_and_gradients_of_one_process(model):
    exact = differences(job_with(), *model, hosts=3)
    assert exact == pytest.approx({"loss": 0, "gradients": 0, "gradients_relative": 0}, abs=1e-5)
    assert 1e-5 < differences(job_with("pooled.bits=8"), *model, hosts=3)["gradients"] < 0.02


def test_a_device_builds_only_its_own_experts(model):
    take_turn(pool := pool_of(model), model)
    built = sum(each.numel() for each in pool.device("a")[1].network.parameters())
    assert built + 12 * pool.package.expert_parameters == model[0].trainable_parameters
    assert [len(host.share.experts) for host in pool.hosts.values()] == [4, 4, 4]


@pytest.mark.parametrize("kind", [records.Begin, records.Forward, records.Backward])
@pytest.mark.parametrize("outcome", [Failure.FORGOTTEN, b"nonsense"])
def test_a_step_that_is_taken_again_applies_no_gradient_twice(model, kind, outcome):
    unbroken, broken = pool_of(model), pool_of(model)
    to_fail = fail_once(broken, "b", kind, outcome)
    first, second = (take_turn(pool, model)[1] | pool.stacked() for pool in (unbroken, broken))
    assert not to_fail and weights_sha256(first) == weights_sha256(second)


def test_a_host_that_restarts_from_its_checkpoint_goes_on_bit_for_bit(model):
    pools = {restarts: pool_of(model) for restarts in (False, True)}
    for restarts, pool in pools.items():
        take_turn(pool, model)
        if restarts:
            pool.hosts["b"].save_through()
            pool.hosts["b"].share = None
        take_turn(pool, model)
    assert weights_sha256(pools[True].stacked()) == weights_sha256(pools[False].stacked())


def test_a_device_that_runs_each_layer_twice_learns_the_same(model):
    pools = {short: pool_of(model) for short in (False, True)}
    learned = [take_turn(p, model, short_of_memory=s)[1] | p.stacked() for s, p in pools.items()]
    assert weights_sha256(learned[0]) == weights_sha256(learned[1])


def test_routing_goes_on_without_a_host_that_falls_silent_mid_step(model):
    fail_once(pool := pool_of(model), "b", records.Backward, Failure.SILENT)
    turn, _ = take_turn(pool, model)
    first, now = model[0].initial_weights(0), pool.stacked()
    moved = {
        pool.pool.placement[layer][number]
        for layer, stack in enumerate(each["up"].name for each in pool.package.stacks)
        for number in np.flatnonzero((now[stack] != first[stack]).any(axis=(1, 2)))
    }
    assert (len(turn.losses), turn.silent, moved) == (3, {"b"}, {"a", "c"})


def test_a_turn_ends_when_it_is_overdue_or_overtaken(model):
    pool = pool_of(model)
    assert len(take_turn(pool, model, overdue=True)[0].losses) == 1
    pool.pool = replace(pool.pool, turn="b")
    fail_once(pool, "c", records.Forward, records.pack(records.Response(refusal="not your turn")))
    with pytest.raises(Overtaken):
        take_turn(pool, model)


ROW = encode_matrix(np.ones((1, 8), np.float32), 32)


@pytest.mark.parametrize(
    ("caller", "question", "reason"),
    [
        ("c", records.Apply(), "not this device's turn"),
        ("a", records.Forward(0, 0, {0: 1}, ROW), "does not host"),
        ("a", records.Forward(0, 0, {1: 2}, ROW), "not a matrix of 2 by 8"),
        ("a", records.Forward(0, 0, {1: 10**9}, ROW), "fewer tokens"),
        ("a", records.Backward(5, ROW), "no forward pass"),
        ("a", records.Collect((0, 0)), "does not host"),
        ("a", records.Borrow(), "stays on its device"),
        ("a", records.Response(), "not a valid request"),
    ],
)
def test_a_host_refuses_what_it_should_not_do(model, caller, question, reason):
    pool = pool_of(model)
    pool.device("a")[0].begin(1, {"b"})
    with pytest.raises(Unanswered, match=reason):
        ask(partial(pool.exchange, caller), {"b": question})


def test_a_relay_borrows_the_most_trained_backbone_that_is_present(model):
    table = pool_of(model, "pooled.backbone=relay")
    peers, table.stores["b"].trained = table.pool.peers, take_turn(table, model)[1]
    peers |= {"b": replace(peers["b"], turns=4), "c": replace(peers["c"], turns=5, present=False)}
    borrow = partial(
        borrow_backbone, partial(table.exchange, "a"), table.pool, table.package.shapes
    )
    weights, turns = borrow(3)
    assert (weights_sha256(weights), turns) == (weights_sha256(table.stores["b"].trained), 4)
    assert borrow(4) is None
    job = table.hosts["b"]._job
    table.hosts["b"] = Host(job, table.package, "b", table.stores["b"], True, lends=False)
    assert borrow(3) is None  # its owner has not granted that


@pytest.mark.parametrize("bits", [4, 8, 32])
def test_a_bundle_written_expert_by_expert_is_the_whole_models(model, tmp_path, bits):
    table, package = pool_of(model), BackbonePackage(model[0].folder)
    held = (replace(p, bits=bits if p.std else 32) for p in package.whole.spec.parameters)
    package.whole.spec = replace(package.whole.spec, parameters=lay_out(held))
    (whole := tmp_path / "whole").mkdir(), (pieced := tmp_path / "pieced").mkdir()
    write_bundle(package.whole, package.whole.initial_weights(0), whole)
    (whole / "blueprint.json").write_bytes(msgspec.json.encode(package.whole.spec))
    experts = fetch_experts(partial(table.exchange, "a"), table.pool, package, set(NAMES))
    assert not assemble_bundle(BackbonePackage(whole), package.initial_weights(0), experts, pieced)
    assert (pieced / "weights.bin").read_bytes() == (whole / "weights.bin").read_bytes()


@pytest.mark.parametrize("hosts", [{"a", "b", "c"}, {"a", "c"}, {"a"}])
def test_a_bundle_answers_as_the_pool_does_with_the_same_hosts(model, tmp_path, hosts):
    _, backbone = take_turn(table := pool_of(model), model)
    fetched = fetch_experts(partial(table.exchange, "a"), table.pool, table.package, hosts)
    assert len(assemble_bundle(table.package, backbone, fetched, tmp_path)) == 12 - 4 * len(hosts)
    experts, trainer = table.device("a")
    experts.begin(1, hosts)
    load_weights(trainer.network.eval(), table.package.spec, backbone)
    inputs = {"values": next(model[1].batches(8))["values"]}
    pooled, served = (e.run("model.onnx", inputs) for e in (trainer.network, Sessions(tmp_path, 1)))
    np.testing.assert_allclose(served[0], pooled[0], atol=1e-5, equal_nan=False)


def test_experts_are_placed_by_memory_in_every_layer_and_never_beyond_it():
    footprint = Footprint(2, 12, 100 * MB, 8 * MB, 2 * MB)
    rooms = {name: footprint.room(mb) for name, mb in {"a": 700, "b": 300, "c": 90}.items()}
    assert [Counter(layer) for layer in place_experts(footprint, rooms)] == [{"a": 9, "b": 3}] * 2
    for tight in ({"a": 23, "b": 1}, {"a": 7, "b": 8, "c": 9}):
        assert Counter(host for layer in place_experts(footprint, tight) for host in layer) == tight
    assert place_experts(footprint, {"a": 22, "b": 1}) is None


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("privacy.secure_sum=true", "sums no updates"),
        ("privacy.epsilon=1", "each token's hidden state"),
        ("model.name=transformer", 'Set model.name to "moe"'),
        ("exchange.codec=trustformer", "Use pooled.bits"),
        ("aggregate.rule=median", "combines no updates"),
        ("round.buffer=2", "take turns"),
        ("round.sample=2", "only in its device"),
        ("round.new_rows=5", "one release"),
        ("simulate.faults.away=0.3", "every host"),
    ],
)
def test_settings_that_rule_a_pool_out_are_refused_with_the_reason(setting, reason):
    with pytest.raises(EdgeflError, match=reason):
        job_with(setting)
