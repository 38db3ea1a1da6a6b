import random
import struct
from collections import Counter

import numpy as np
import pytest
import zstandard

from edgefl.codecs import PayloadError
from edgefl.codecs.budgeted import BudgetedCodec
from edgefl.codecs.kmeans import KMeansCodec
from edgefl.codecs.none import NoneCodec
from edgefl.codecs.payload import Kind, header
from edgefl_models.weights import shapes_of

SHAPES = {"bias": (16,), "weight": (64, 16)}
CODECS = {
    "sparse": KMeansCodec(SHAPES, 0.004, 2),
    "top-k": KMeansCodec(SHAPES, 0.2, 3),
    "dense": KMeansCodec(SHAPES, 0.9, 16),
    "budgeted": BudgetedCodec(SHAPES, 600, 2),
    "none": NoneCodec(SHAPES),
}
ZSTD_MAGIC = zstandard.FRAME_HEADER
every_codec = pytest.mark.parametrize("codec", CODECS.values(), ids=CODECS)


def good_payload(codec):
    rng = np.random.default_rng(0)
    update = {name: rng.standard_normal(shape, np.float32) for name, shape in codec.shapes.items()}
    return codec.encode(update, codec.plan(update, 1))


def kmeans_payload(body, count=1, centroids=2):
    counts = struct.pack("<BI", centroids - 1, count)
    return header(Kind.KMEANS, SHAPES) + counts + zstandard.compress(body)


def with_factors(frame, rest=None):
    rest = rest or kmeans_payload(bytes(8), count=0)
    return header(Kind.BUDGETED, SHAPES) + struct.pack("<I", len(frame)) + frame + rest


def mutated(content, rng):
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        start = rng.randint(0, rng.choice([24, len(content)]))
        size = rng.choice([1, 1, 2, 4])
        new = rng.choice([rng.randbytes(size), b"\xff" * size, bytes(size), b""])
        content[start : start + rng.choice([size, size, size, 0])] = new
    return bytes(content)


def mutated_inside_its_frame(payload, rng):
    """Most damage to a zstd frame stops at zstd, and never reaches the parser behind it."""
    start = payload.index(ZSTD_MAGIC)
    unpacker = zstandard.ZstdDecompressor().decompressobj()
    body = unpacker.decompress(payload[start:])
    frame = zstandard.compress(mutated(body, rng))
    if payload.startswith(header(Kind.BUDGETED, SHAPES)):
        return with_factors(frame, unpacker.unused_data)
    return payload[:start] + frame


def fuzz(codec, payload, cases, seed):
    rng, outcomes = random.Random(seed), Counter()
    mutations = [mutated, mutated_inside_its_frame] if ZSTD_MAGIC in payload else [mutated]
    for _ in range(cases):
        try:
            update = codec.decode(rng.choice(mutations)(payload, rng))
        except PayloadError:
            outcomes["refused"] += 1
        else:
            outcomes["decoded"] += 1
            assert shapes_of(update) == SHAPES
            assert all(np.isfinite(tensor).all() for tensor in update.values())
    return outcomes


@every_codec
def test_a_damaged_payload_is_refused_or_well_formed_in_little_memory(codec, peak_bytes):
    payload, outcomes = good_payload(codec), Counter()
    assert peak_bytes(lambda: outcomes.update(fuzz(codec, payload, 1000, seed=0))) < 2_000_000
    assert outcomes["refused"] > 100 and outcomes["decoded"] > 10


@every_codec
def test_a_payload_cut_short_or_extended_is_refused(codec):
    payload = good_payload(codec)
    for bad in [*(payload[:size] for size in range(len(payload))), payload + b"\0", payload * 2]:
        with pytest.raises(PayloadError):
            codec.decode(bad)


@every_codec
def test_a_later_format_is_refused_by_its_number(codec):
    with pytest.raises(PayloadError, match="format 2"):
        codec.decode(b"\2" + good_payload(codec)[1:])


def test_a_payload_of_another_codec_is_refused():
    with pytest.raises(PayloadError, match="another codec"):
        CODECS["sparse"].decode(good_payload(CODECS["none"]))


def test_a_payload_of_as_many_values_in_other_shapes_is_refused():
    with pytest.raises(PayloadError, match="other names or shapes"):
        CODECS["none"].decode(good_payload(NoneCodec({**SHAPES, "weight": (16, 64)})))


@pytest.mark.parametrize("declares_its_size", [True, False])
@pytest.mark.parametrize("name", ["sparse", "budgeted"])
def test_a_frame_that_unpacks_to_too_much_is_never_unpacked(name, declares_its_size, peak_bytes):
    packer = zstandard.ZstdCompressor(write_content_size=declares_its_size)
    frame = packer.compress(bytes(20_000_000))
    payload = {
        "sparse": header(Kind.KMEANS, SHAPES) + struct.pack("<BI", 1, 1) + frame,
        "budgeted": with_factors(frame),
    }[name]

    def decode():
        with pytest.raises(PayloadError, match="more than this job can need"):
            CODECS[name].decode(payload)

    assert peak_bytes(decode) < 1_000_000


def test_a_payload_written_by_hand_from_the_manual_decodes():
    centroids = bytes([0, 0x80, 0, 0]) + bytes([0xC0, 0x3F, 0xBF, 0x40])  # -2, 1; -0.5, 2
    gaps = bytes([3, 12, 255]) + bytes([45, 0, 0, 0])
    update = CODECS["sparse"].decode(kmeans_payload(centroids + gaps + bytes([0b101]), count=3))
    expected = {name: np.zeros(shape, np.float32) for name, shape in SHAPES.items()}
    expected["bias"][3] = 1
    expected["weight"].flat[[0, 301]] = -0.5, 2
    np.testing.assert_equal(update, expected)


@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        (kmeans_payload(bytes(10), count=2**32 - 1), "the model only 1040"),
        (kmeans_payload(b"\x80\0\0\0\x7f\0\0\0" + bytes(2)), "infinite"),
        (kmeans_payload(bytes(8) + b"\xff" * 5 + bytes(1)), "past the end"),
        (kmeans_payload(bytes(13) + b"\3", centroids=3), "names no centroid"),
        (kmeans_payload(bytes(11)), "too many"),
    ],
    ids=["count", "centroid", "position", "label", "length"],
)
def test_a_kmeans_payload_that_breaks_a_rule_is_refused_with_the_cause(payload, cause):
    with pytest.raises(PayloadError, match=cause):
        CODECS["sparse"].decode(payload)


def factors_by_hand(rank=1, scale=0.5, tokens=(0x22, 0x1F, 0x63, 0xE0, 0xE0, 0xE0, 0x60)):
    """Rows 0 and 9, at 2 and -1, times a row of 16 with 3 in its second place, with a gain of 4."""
    rows = bytes([0x80, 0x40, 0, 0, 0, 0, 0, 0])
    body = bytes([rank]) + struct.pack("<f", scale) + b"\4" + rows + bytes([0, 1, *tokens])
    return with_factors(zstandard.compress(body))


def test_factors_written_by_hand_from_the_manual_decode():
    expected = {name: np.zeros(shape, np.float32) for name, shape in SHAPES.items()}
    expected["weight"][[0, 9], 1] = 12, -6
    np.testing.assert_equal(CODECS["budgeted"].decode(factors_by_hand()), expected)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"rank": 17}, "too many factors"),
        ({"scale": -1}, "not above zero"),
        ({"scale": 3e38}, "infinite"),
        ({"tokens": [0x22] * 17}, "too many or too few levels"),
        ({"tokens": [0] * 18}, "out of range"),
    ],
)
def test_factors_that_break_a_rule_are_refused_with_the_cause(change, cause):
    with pytest.raises(PayloadError, match=cause):
        CODECS["budgeted"].decode(factors_by_hand(**change))
