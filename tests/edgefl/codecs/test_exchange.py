import numpy as np
import pytest

from edgefl.codecs import PayloadError, make_exchange
from edgefl.codecs.base import Trainables
from edgefl.job import Job
from edgefl.job.tables import ExchangeSettings
from edgefl_models.errors import EdgeflError
from edgefl_models.weights import shapes_of

SHAPES = {"weight": (60, 20), "bias": (20,), "gain": ()}
every_codec = pytest.mark.parametrize("name", ["kmeans", "none", "auto"])


def normal(shapes=SHAPES):
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def exchange(name="kmeans", shapes=SHAPES, adapters=False, **settings):
    job = Job(exchange=ExchangeSettings(codec=name, **settings))
    return make_exchange(job, Trainables(shapes, adapters))


def encode(codec, update):
    return codec.encode(update, codec.plan(normal(codec.shapes), 1))


@every_codec
def test_a_decoded_update_has_the_jobs_tensors_and_can_be_changed(name):
    codec = exchange(name).up
    decoded = codec.decode(encode(codec, normal()))
    assert list(shapes_of(decoded).items()) == list(SHAPES.items())
    assert all(t.dtype == np.float32 and t.flags.writeable for t in decoded.values())


@every_codec
def test_equal_updates_give_equal_bytes_however_they_are_held(name):
    update = normal()
    other = {key: np.array(update[key], order="F") for key in reversed(update)}
    assert encode(exchange(name).up, update) == encode(exchange(name).up, other)


@every_codec
def test_encoding_leaves_the_update_as_it_was(name):
    update = normal()
    encode(exchange(name).up, update)
    np.testing.assert_equal(update, normal())


@every_codec
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_is_not_encoded(name, value):
    update = normal()
    update["weight"][17, 3] = value
    with pytest.raises(PayloadError, match="infinite or not a number"):
        encode(exchange(name).up, update)


def test_a_nan_that_the_sample_misses_is_not_encoded():
    shapes = {"weight": (500_000,)}
    update = normal(shapes)
    update["weight"][1] = np.nan
    with pytest.raises(PayloadError, match="not a number"):
        encode(exchange(shapes=shapes).up, update)


@every_codec
def test_an_update_of_other_shapes_is_not_encoded(name):
    with pytest.raises(PayloadError, match="shapes"):
        encode(exchange(name).up, normal({**SHAPES, "weight": (20, 60)}))


def test_none_loses_nothing():
    codec = exchange("none").up
    np.testing.assert_equal(codec.decode(encode(codec, normal())), normal())


def test_an_unknown_codec_is_refused_with_the_choices():
    with pytest.raises(EdgeflError, match=r'"zip".*kmeans, none, shared'):
        exchange("zip")


def test_the_jobs_settings_win_over_the_defaults():
    up, down, momentum = exchange(keep_up=0.1, keep_down=0.2, centroids=3, momentum=0.0)
    assert momentum == 0
    for codec, count in [(up, 122), (down, 244)]:
        decoded = codec.decode(encode(codec, normal()))
        assert sum(map(np.count_nonzero, decoded.values())) == count
        assert len(set(decoded["weight"].ravel()) - {0}) == 3


def test_adapters_are_sparsified_less_than_a_whole_model():
    shapes = {"weight": (1000, 400)}
    sizes = [len(encode(exchange(shapes=shapes, adapters=a).up, normal(shapes))) for a in (0, 1)]
    assert 2 * sizes[0] < sizes[1]
