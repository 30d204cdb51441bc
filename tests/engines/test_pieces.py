import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from headrace.pipeline.engines.pieces import cut_sorted


def budget(positions):
    return lambda length: (max(1, positions // length), length)


@given(st.lists(st.integers(1, 300), min_size=1), st.booleans(), st.integers(1, 2000), st.integers(0, 100))
def test_pieces_cover_every_row_once_within_the_budget(lengths, padded, positions, slack):
    lengths, covered = np.array(sorted(lengths, reverse=True)), 0
    for start, end, length in cut_sorted(lengths, padded, budget(positions), slack):
        assert start == covered < end and length == lengths[start]
        assert end - start == 1 or (end - start) * length <= positions
        assert (length - lengths[start:end]).sum() <= (slack if padded else 0)
        covered = end
    assert covered == len(lengths)


def test_one_long_text_does_not_make_short_ones_pay():
    assert list(cut_sorted(np.array([250, 10, 9, 5]), True, budget(1024), 24)) == [(0, 1, 250), (1, 4, 10)]
