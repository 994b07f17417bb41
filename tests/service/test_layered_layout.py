from itertools import combinations, pairwise

import numpy as np
import pytest

from twinfer.service.results.layered_layout import lay_out


@pytest.mark.parametrize("seed", range(10))
def test_no_boxes_overlap_and_no_edge_crosses_one(seed):
    rng = np.random.default_rng(seed)
    edges = [pair for pair in combinations(range(36), 2) if rng.random() < 0.07]
    centres, routes = lay_out(36, edges, width=200, height=40, gap=20)
    assert all(abs(a[0] - b[0]) > 200 or abs(a[1] - b[1]) > 40 for a, b in combinations(centres, 2))
    for (source, target), route in zip(edges, routes, strict=True):
        assert (route[0], route[-1]) == (centres[source], centres[target])
        assert all(upper[1] < lower[1] for upper, lower in pairwise(route))
        assert all(abs(x - box[0]) > 100 for x, y in route[1:-1] for box in centres if box[1] == y)


def test_a_weight_sits_just_above_its_user_and_parallel_chains_do_not_cross():
    centres, _ = lay_out(4, [(0, 1), (1, 3), (2, 3)], 200, 40, 20)
    assert centres[2][1] == centres[1][1]
    (a, b, c, d), _ = lay_out(4, [(0, 3), (1, 2)], 200, 40, 20)
    assert (a[0], b[0]) == (d[0], c[0])
    assert lay_out(0, [], 200, 40, 20) == ([], [])
