import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from benchmarks.privacy.in_process_sum import PHASES, InProcessSum
from edgefl.privacy.secure_aggregation import masks, records, ring
from edgefl.privacy.secure_aggregation.records import Refused
from edgefl.wire.errors import Dropped
from edgefl.wire.keys import Identity

ONE = "device-0"


def table_at(phase, size=10, threshold=3):
    table = InProcessSum(size, 64, threshold)
    while table.collector.phase != phase:
        table.play()
    return table


def place_of(table, name):
    return table.collector._places[name]


@pytest.mark.parametrize("phase", PHASES)
def test_sum_is_exact_with_three_of_ten_lost_in_any_phase(phase):
    table = InProcessSum(10, 64)
    total = table.run({phase: table.present[:3]})
    assert len(table.counted) == (10 if phase in ("consent", "reveal") else 7)
    assert total.tolist() == table.plain_sum.tolist()


def test_sum_is_exact_on_a_sparse_ring_with_losses_in_every_phase(monkeypatch):
    monkeypatch.setattr(ring, "MIN_REACH", -5)
    table = InProcessSum(30, 64)
    assert len(ring.group_of(0, 30)) == 17
    total = table.run({phase: [table.present[at]] for at, phase in enumerate(PHASES)})
    assert total.tolist() == table.plain_sum.tolist() and len(table.counted) == 27


def test_largest_values_do_not_wrap():
    table = InProcessSum(4, 3)
    table.vectors = {name: np.array([127, -127, 2**28], np.int32) for name in table.present}
    assert table.run({}).tolist() == [508, -508, 2**30]


@pytest.mark.parametrize("phase", PHASES[:3])
def test_there_is_no_sum_below_the_threshold(phase):
    enough, short = (InProcessSum(10, 64, threshold=8) for _ in range(2))
    assert enough.run({phase: enough.present[:2]}) is not None
    assert short.run({phase: short.present[:3]}) is None


def test_masked_zeros_look_random_and_masks_are_used_once():
    zeros, seen = np.zeros(20_000, np.int32), set()
    for _ in range(2):
        table = table_at("update", size=3)
        device = table.devices[ONE]
        device.answer(table.collector.request(ONE))
        masked = device.mask(zeros)
        assert max(map(masked.count, range(256))) < 2 * len(masked) / 256
        seen.add(masked)
        with pytest.raises(Refused, match="have been used"):
            device.mask(zeros)
    assert len(seen) == 2


def test_device_refuses_keys_that_their_owner_did_not_sign():
    table = table_at("shares")
    request, other = table.collector.request(ONE), place_of(table, "device-1")
    forged = replace(request.group[other], signing=Identity.generate().public.signing)
    with pytest.raises(Refused, match="signature"):
        table.devices[ONE].answer(replace(request, group=request.group | {other: forged}))


def test_gateway_refuses_keys_that_the_enrolled_device_did_not_sign():
    table = table_at("keys")
    keys = table.devices[ONE].answer(table.collector.request(ONE))
    with pytest.raises(Refused, match="signature"):
        table.collector.take(ONE, table.identities["device-1"].public.signing, keys)


def test_device_refuses_to_mask_with_few_neighbours():
    table = table_at("update")
    request = table.collector.request(ONE)
    few = dict(list(request.sealed.items())[:3])
    sharers = ring.to_bitmap([*few, place_of(table, ONE)], 10)
    with pytest.raises(Refused, match="too few"):
        table.devices[ONE].answer(replace(request, sealed=few, sharers=sharers))
    with pytest.raises(Refused, match="not from the neighbours named"):
        table.devices[ONE].answer(replace(request, sealed=few))


def test_device_consents_to_one_set_of_survivors_only():
    table = table_at("consent")
    request, device = table.collector.request(ONE), table.devices[ONE]
    assert device.answer(request) == device.answer(request)
    fewer = ring.to_bitmap(set(range(10)) - {place_of(table, "device-1")}, 10)
    with pytest.raises(Refused, match="differs"):
        device.answer(replace(request, survivors=fewer))


def test_gateway_that_tells_two_stories_gets_shares_for_at_most_one():
    table = table_at("consent")
    request = table.collector.request(ONE)
    without_one = ring.to_bitmap(set(range(10)) - {place_of(table, ONE)}, 10)
    told = dict.fromkeys(table.present[:4], request)
    told |= {name: replace(request, survivors=without_one) for name in table.present[4:]}
    consents = {place_of(table, n): table.devices[n].answer(told[n]).signature for n in told}
    alike = {place_of(table, name): consents[place_of(table, name)] for name in table.present[:4]}
    for name in table.present[:4]:
        for shown, cause in ((consents, "signature"), (alike, "too few neighbours agree")):
            with pytest.raises(Refused, match=cause):
                table.devices[name].answer(records.AskReveal(request.attempt, shown))


def test_a_false_share_gives_no_sum_rather_than_a_wrong_one():
    table = table_at("update")
    table.play(lost=[ONE])
    table.play()
    for name in table.present:
        reveal = table.devices[name].answer(table.collector.request(name))
        shares = reveal.shares | {place_of(table, ONE): bytes(16)}
        table.collector.take(name, b"", replace(reveal, shares=shares))
    with pytest.raises(Refused, match="not the one that was promised"):
        table.collector.unmask(10)


@pytest.mark.parametrize("size", [100, 1000])
def test_ring_keeps_every_majority_when_a_random_30_percent_are_lost(size):
    lost = set(random.Random(0).sample(range(size), size * 3 // 10))
    groups = [set(ring.group_of(place, size)) for place in range(size)]
    assert len(groups[0]) < 100
    assert all(len(group - lost) >= ring.majority(size) for group in groups)
    assert all(place in groups[other] for place, group in enumerate(groups) for other in group)


@settings(derandomize=True, max_examples=60)
@given(st.integers(2, 32), st.integers(2, 40))
def test_vector_comes_back_from_its_bits(bits, length):
    values = np.random.default_rng(bits).integers(-(2 ** (bits - 1)), 2 ** (bits - 1), length)
    written = masks.write_vector(values.astype(np.int32).view(np.uint32), bits)
    assert masks.signed(masks.read_vector(written, length, bits), bits).tolist() == values.tolist()
    with pytest.raises(Refused, match="wrong length"):
        masks.read_vector(written[1:], length, bits)


@pytest.mark.parametrize("phase", PHASES[1:])
def test_damaged_request_is_answered_or_refused_and_nothing_else(phase):
    draws = random.Random(0)
    for _ in range(12):
        table = table_at(phase, size=3)
        content = bytearray(records.pack(table.collector.request(ONE)))
        content[draws.randrange(len(content))] ^= 1 << draws.randrange(8)
        try:
            reply = table.devices[ONE].answer(records.read(bytes(content)))
        except (Refused, Dropped):
            continue
        assert reply is None or reply.attempt == table.collector.attempt
