"""What a job makes of other packages' plugins, which are found by real entry points."""

import importlib
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec
import numpy as np
import pytest

import edgefl
from deployment import UNMASKED, Deployment
from edgefl.codecs import PayloadError, Trainables, make_exchange
from edgefl.job.file import job_text, load_job
from edgefl.job.plugins import check_needs, needs_of
from edgefl.methods import method_of
from edgefl.uplink.membership import job_in
from edgefl_gateway.admission import Admission
from edgefl_gateway.store import GatewayStore
from edgefl_models import plugins
from edgefl_models.errors import EdgeflError
from edgefl_models.package import load_examples

EXAMPLE = Path(__file__).parents[2] / "docs/examples/plugin"
EXTRAS = """
from edgefl.aggregation.bounded_mean import BoundedMean
from edgefl.aggregation.nesterov import Nesterov
from edgefl_models.plugins import PluginSettings
from edgefl_models.training.local_update import LocalUpdate

class Paced(LocalUpdate):
    class Settings(PluginSettings):
        table = "paced"
        paces: tuple[float, ...] = (1.0, 0.5)
        rest: int = 2

        def conflicts(self, job):
            if self.rest > job.train.steps:
                yield "paced.rest is more than train.steps."

class Vote(BoundedMean):
    class Settings(PluginSettings):
        table = "vote"
        share: float = 0.5

class Glide(Nesterov): ...

class Grabby(Nesterov):
    class Settings(PluginSettings):
        table = "train"
"""
ENTRY_POINTS = {
    "example": msgspec.toml.decode((EXAMPLE / "pyproject.toml").read_bytes())["project"][
        "entry-points"
    ],
    "local": {"edgefl.local_updates": {"paced": "extras:Paced"}},
    "central": {
        "edgefl.aggregators": {"vote": "extras:Vote"},
        "edgefl.server_optimizers": {"glide": "extras:Glide", "grabby": "extras:Grabby"},
    },
    "broken": {
        "edgefl.methods": {"cracked": "cracked:Method"},
        "edgefl.modalities": {"cracked": "cracked:Modality"},
    },
    "rival": {"edgefl.codecs": {"sign": "rival:Sign"}},
}
ON_DEVICES = "train.update=paced", "paced.paces=[0.25]"
ON_THE_GATEWAY = "aggregate.rule=vote", "aggregate.optimizer=glide", "vote.share=0.75"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """`with installed(NAME...):` puts those of ENTRY_POINTS on this process's path."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "extras.py").write_text(EXTRAS)
    (folder / "cracked.py").write_text("raise RuntimeError('no such bus')")
    for name, groups in ENTRY_POINTS.items():
        (info := folder / name / f"{name}-1.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        sections = (
            f"[{group}]\n" + "".join(f"{key} = {target}\n" for key, target in entries.items())
            for group, entries in groups.items()
        )
        (info / "entry_points.txt").write_text("".join(sections))

    @contextmanager
    def block(*names):
        try:
            with pytest.MonkeyPatch.context() as patch:
                for path in (EXAMPLE, folder, *(folder / name for name in names)):
                    patch.syspath_prepend(path)
                forget_plugins()
                yield
        finally:
            forget_plugins()

    return block


def forget_plugins():
    plugins._entry_points.cache_clear()
    plugins._load.cache_clear()


@pytest.fixture(scope="module")
def gateway(installed, tmp_path_factory):
    """The folder of a job that chooses a local update, an aggregator and a server optimizer."""
    fleet = Deployment(tmp_path_factory.mktemp("fleet"), "mqtt://127.0.0.1:1883")  # never started
    with installed("local", "central"):
        fleet.init(*ON_DEVICES, *ON_THE_GATEWAY)
    with closing((store := GatewayStore(fleet.gateway)).database):
        yield store


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("sign.blok=64", "unknown key sign.blok. Did you mean sign.block?"),
        ("sing.block=64", "unknown key sing.block. Did you mean sign.block?"),
        ("sign.block=2", "sign.block cannot be 2. Expected int >= 8."),
        ("hex.max_bytes=many", "hex.max_bytes cannot be 'many'. Expected int, got str."),
        ("partial=1", "partial is a table. Set one of its keys, as in partial.frozen."),
        ("hex.max_bytes=6", '[hex] would be ignored. Set data.modality to "hex", or remove it.'),
        ("fedprox.mu=0.5", 'Set train.update to "fedprox"'),
        ("paced.rest=17", "paced.rest is more than train.steps."),
    ],
)
def test_a_plugins_table_is_checked_like_any_other(installed, setting, message):
    with installed("example", "local"), pytest.raises(EdgeflError) as refusal:
        load_job(None, [setting])
    assert message in str(refusal.value)


def test_a_job_with_plugins_survives_being_written_as_a_file(installed, tmp_path):
    with installed("example", "local"):
        job = load_job(EXAMPLE / "job.toml", ON_DEVICES)
        (tmp_path / "job.toml").write_bytes(job_text(job))
        assert load_job(tmp_path / "job.toml") == job
    assert job.tables["sign"] == {"block": 64} and job.tables["hex"] == {"max_bytes": 6}


def test_the_stored_job_has_auto_resolved_and_its_plugins_defaults_written_in(gateway):
    job = gateway.assignment().job
    assert (load_job(None).exchange.codec, job.exchange.codec) == ("auto", "kmeans")
    assert job.tables == {"paced": {"paces": [0.25], "rest": 2}, "vote": {"share": 0.75}}


def test_a_device_gets_its_plugins_table_and_needs_none_of_the_gateways_plugins(installed, gateway):
    with installed("local"):
        job = job_in(Admission(gateway).offer)
        settings = importlib.import_module("extras").Paced.Settings.of(job)
        strategy = method_of(job).strategy(gateway.package())
    assert (settings.paces, settings.rest) == ((0.25,), 2)
    assert (job.aggregate.rule, job.aggregate.optimizer) == ("vote", "glide")
    assert strategy.shapes == gateway.package().shapes


def test_a_device_names_only_the_plugin_that_it_lacks(gateway):
    with pytest.raises(EdgeflError, match=r"^the job needs update:paced\. Install the plugin"):
        job_in(Admission(gateway).offer)


def test_needs_list_a_devices_plugins_and_otherwise_only_what_the_first_release_knows(
    installed, gateway
):
    spec, plain = gateway.package().spec, {"kit:1", "task:classify"}
    with installed("example", "local", "central"):
        job = load_job(EXAMPLE / "job.toml", [*ON_DEVICES, *ON_THE_GATEWAY])
    theirs = {"codec:sign", "method:partial", "modality:hex", "update:paced"}
    assert set(needs_of(job, spec.with_modality("hex"))) == plain | theirs
    for settings, more in (([UNMASKED], set()), ([], {"codec:shared", "privacy:secure-sum-2"})):
        job = method_of(load_job(None, settings)).resolved(gateway.package())
        assert set(needs_of(job, spec)) == plain | more


@pytest.mark.parametrize(
    ("key", "built_in"),
    [
        ("method", "federated"),
        ("exchange.codec", "auto"),
        ("train.update", "fedprox"),
        ("aggregate.rule", "median"),
        ("aggregate.optimizer", "yogi"),
    ],
)
def test_an_unknown_plugin_is_refused_with_the_choices(key, built_in):
    with pytest.raises(EdgeflError, match=f'{key} is "other". Choose from: .*{built_in}.*install'):
        load_job(None, {key: "other"})


def test_a_broken_plugin_fails_only_the_jobs_that_choose_it(installed):
    with installed("example", "broken"):
        # Methods are searched by name for the owner of [partial], so "cracked" is met first.
        assert load_job(EXAMPLE / "job.toml").tables["partial"] == {"frozen": ["*.attention.*"]}
        with pytest.raises(EdgeflError, match=r"cracked:Method fails to load: .*no such bus"):
            load_job(None, ["method=cracked"])


def test_without_its_plugin_a_gateway_still_revokes_and_says_what_is_wrong(installed, tmp_path):
    fleet = Deployment(tmp_path, "mqtt://127.0.0.1:1883")  # never started
    with installed("example"):
        fleet.init("exchange.codec=sign")
    gateway = edgefl.Gateway(fleet.gateway)
    gateway.invite("stolen")
    gateway.revoke("stolen")
    status = gateway.status()
    assert status["devices"][0]["state"] == "revoked"
    assert 'exchange.codec is "sign"' in status["problem"]


def test_a_job_whose_plugin_is_missing_names_the_plugin_and_not_its_table():
    with pytest.raises(EdgeflError, match=r'job.toml: method is "partial"\. .*install the plugin'):
        load_job(EXAMPLE / "job.toml")


def test_a_device_cannot_take_part_with_a_plugin_that_fails_to_load(installed):
    with installed("broken"), pytest.raises(EdgeflError, match="no such bus"):
        check_needs(["modality:cracked"])


def test_a_plugin_cannot_take_a_table_that_is_anothers(installed):
    with (
        installed("central"),
        pytest.raises(EdgeflError, match=r"\[train\] is the table of extras"),
    ):
        load_job(None, ["aggregate.optimizer=grabby"])


def test_a_name_that_two_packages_register_is_refused_with_both(installed):
    with installed("example", "rival"):
        assert load_job(None, ["method=partial"]).method == "partial"
        with pytest.raises(EdgeflError, match=r"both edgefl_example.sign:SignCodec and rival:Sign"):
            load_job(None, ["exchange.codec=sign"])


@pytest.fixture
def sign(installed):
    with installed("example"):
        job = load_job(None, [UNMASKED, "exchange.codec=sign", "sign.block=8"])
        return make_exchange(job, Trainables({"a": (2, 4), "b": (3,)})).up


def test_the_example_codec_keeps_each_sign_and_each_blocks_mean_size(sign):
    update = {"a": np.float32([[1, -3, 1, 3], [-2, 2, 0, -4]]), "b": np.float32([9, -3, 3])}
    decoded = sign.decode(sign.encode(update, b""))
    assert decoded["a"].tolist() == [[2, -2, 2, 2], [-2, 2, 2, -2]]
    assert decoded["b"].tolist() == [5, -5, 5] and decoded["b"].dtype == np.float32
    with pytest.raises(PayloadError):
        sign.encode(update | {"b": np.float32([1, np.nan, 1])}, b"")


@pytest.mark.parametrize("payload", [bytes(9), bytes(11), b"\xff" * 10])
def test_the_example_codec_refuses_a_short_long_or_not_finite_payload(sign, payload):
    assert not sign.decode(bytes(10))["a"].any()
    with pytest.raises(PayloadError):
        sign.decode(payload)


def test_the_example_method_leaves_frozen_tensors_alone_in_local_steps(installed, gateway):
    package = gateway.package()
    with installed("example"):
        method = method_of(load_job(None, {"method": "partial", "partial.frozen": ["head.*"]}))
    first = package.initial_weights(0)
    examples = load_examples(package, gateway.folder.parent / "sample.csv")
    trained = method.trainer(package).train(first, examples, seed=0, progress=0, steps=2).weights
    assert {n for n in first if (trained[n] == first[n]).all()} == {"head.weight", "head.bias"}


@pytest.mark.parametrize(("pattern", "cause"), [("tail.*", "no tensor"), ("*", "every tensor")])
def test_the_example_method_refuses_to_freeze_nothing_or_all(installed, gateway, pattern, cause):
    with installed("example"), pytest.raises(EdgeflError, match=f"partial.frozen .*{cause}"):
        job = load_job(None, {"method": "partial", "partial.frozen": [pattern]})
        method_of(job).strategy(gateway.package())
