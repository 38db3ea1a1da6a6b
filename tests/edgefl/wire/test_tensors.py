import numpy as np
import pytest

from edgefl.wire.errors import Dropped
from edgefl.wire.tensors import NotFinite, decode_matrix, encode_matrix

SIZES = np.float32([[1e-9], [0], [1], [1e9]])
MATRIX = np.random.default_rng(0).standard_normal((4, 128), np.float32) * SIZES


def test_float32_arrives_bit_for_bit():
    assert decode_matrix(encode_matrix(MATRIX, 32), 4, 128).tobytes() == MATRIX.tobytes()


def test_8_bits_take_a_quarter_and_round_each_row_by_its_own_size():
    content = encode_matrix(MATRIX, 8)
    errors = np.abs(decode_matrix(content, 4, 128) - MATRIX).max(1)
    assert (errors <= np.abs(MATRIX).max(1) / 253).all()
    assert len(content) < MATRIX.nbytes / 3.7


@pytest.mark.parametrize("columns", [1, 127, 128])
def test_kmeans_codes_take_an_eighth_and_keep_each_row_near(columns):
    matrix = np.tile(MATRIX[:, :columns], (25, 1))[:99]
    content = encode_matrix(matrix, 4)
    errors = np.linalg.norm(decode_matrix(content, *matrix.shape) - matrix, axis=1)
    assert (errors <= 0.12 * np.linalg.norm(matrix, axis=1)).all()
    assert columns == 1 or len(content) < matrix.nbytes / 7.3


@pytest.mark.parametrize("bits", [4, 8, 32])
def test_another_shape_length_or_format_or_a_value_that_is_no_number_is_dropped(bits):
    content, nan = encode_matrix(MATRIX, bits), np.float32("nan").tobytes()
    spoiled = [b"", content[:-1], content + b"0", b"\2" + content[1:]]
    for bad in [*spoiled, content[:10] + nan + content[14:], encode_matrix(MATRIX.T, bits)]:
        with pytest.raises(Dropped):
            decode_matrix(bad, 4, 128)
    with pytest.raises(NotFinite):
        encode_matrix(MATRIX + np.inf, bits)
