import numpy as np
import pytest

from twinfer.runtime.generation.answers import StopStrings
from twinfer.runtime.generation.sampling import Sampling

CHANCES = np.array([0.1, 0.5, 0.15, 0.25, 0.0])
LOGITS = np.array([*np.log(CHANCES[:4]), -np.inf], np.float32)


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, CHANCES),
        ({"temperature": 0.5}, CHANCES**2),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 3}, CHANCES * [0, 1, 1, 1, 0]),
        ({"top_p": 0.7}, CHANCES * [0, 1, 0, 1, 0]),
        ({"top_p": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0, 0]),
        ({"min_p": 0.25}, CHANCES * [0, 1, 1, 1, 0]),
        ({"logit_bias": {0: np.log(5)}}, CHANCES * [5, 1, 1, 1, 1]),
    ],
)
def test_tokens_are_drawn_with_their_chances(settings, weights):
    drawn = [Sampling(seed=seed, **settings).choose_token(LOGITS, np.array([0]), 1) for seed in range(-500, 500)]
    shares = np.bincount(drawn, minlength=5) / len(drawn)
    np.testing.assert_allclose(shares, np.divide(weights, np.sum(weights)), atol=0.05)
    np.testing.assert_array_equal(shares > 0, np.greater(weights, 0))


def test_top_p_reaches_far_into_a_flat_distribution():
    logits = np.linspace(0, -0.01, 2000)
    drawn = [Sampling(top_p=0.5, seed=seed).choose_token(logits, np.array([0]), 1) for seed in range(100)]
    assert 900 < max(drawn) < 1000


@pytest.mark.parametrize(
    ("settings", "logits", "chosen"),
    [
        ({"repetition_penalty": 2}, [3, 3, 2], 2),
        ({"repetition_penalty": 2}, [-1, -1, -1.5], 2),
        ({"presence_penalty": 1}, [2, 2.5, 1.8], 0),
        ({"presence_penalty": 1}, [2, 3.5, 1.8], 1),
        ({"frequency_penalty": 1}, [2, 3.5, 1.8], 0),
    ],
)
def test_only_the_repetition_penalty_counts_the_prompt(settings, logits, chosen):
    assert Sampling(temperature=0, **settings).choose_token(np.array(logits), np.array([0, 1, 1]), 1) == chosen


@pytest.mark.parametrize(
    ("pieces", "given"),
    [(["xa", "a", "b", "cy"], ["x", "a", "", ""]), (["ab", "d", "a"], ["", "abd", "a"]), (["x!abc"], ["x"])],
)
def test_no_part_of_a_stop_string_is_given_out(pieces, given):
    stops = StopStrings(["abc", "!"])
    assert [stops.push(piece, n == len(pieces)) for n, piece in enumerate(pieces, 1)] == given
