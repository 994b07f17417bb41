"""What the samples cannot show: the CTC loss against its definition, and values that are out of range."""

import itertools

import numpy as np
import pytest
from running import run
from scipy.special import softmax

from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import InputError
from twinfer.runtime.ops.samples import Sample, given
from twinfer.runtime.ops.sequence.ctc import CTCGreedyDecoderSeqLen, CTCLoss
from twinfer.runtime.ops.sparse.strings import StringTensorPack

LOGITS = np.random.default_rng(0).standard_normal((1, 4, 3))
BLANK = 2


def computed(definition, *arrays, **attributes):
    feeds = [given(array, DType.of(np.asarray(array))) for array in arrays]
    return run("REF", *Sample(*feeds, **attributes).case(definition, definition.versions[-1], DType.f64)).outputs


@pytest.mark.parametrize("merge", [True, False])
@pytest.mark.parametrize("target", [[], [1], [0, 0], [0, 1, 1], [1, 1, 1]])
def test_the_loss_sums_every_path_that_decodes_to_the_target(target, merge):
    def decoded(path):
        return [label for label in ((key for key, _ in itertools.groupby(path)) if merge else path) if label != BLANK]

    chances = softmax(LOGITS[0], axis=1)
    paths = [path for path in itertools.product(range(3), repeat=4) if decoded(path) == target]
    (loss,) = computed(CTCLoss, LOGITS, [4], [[*target, 0, 0, 0, 0][:4]], [len(target)], ctc_merge_repeated=merge)
    assert np.exp(-loss[0]) == pytest.approx(sum(chances[range(4), path].prod() for path in paths))


@pytest.mark.parametrize(
    ("definition", "arrays", "cause"),
    [
        (CTCLoss, (LOGITS, [5], [[0, 0, 0, 0]], [1]), "logit length must be from 0 to 4"),
        (CTCLoss, (LOGITS, [4], [[3, 0, 0, 0]], [1]), "among the 3 classes"),
        (CTCGreedyDecoderSeqLen, (LOGITS, [-1]), "sequence length must be from 0 to 4"),
        (StringTensorPack, ([1], [0], np.uint8([65, 66])), "within the 2 symbols"),
        (StringTensorPack, ([0], [3], np.uint8([65, 66])), "within the 2 symbols"),
    ],
)
def test_values_out_of_range_are_refused(definition, arrays, cause):
    with pytest.raises(InputError, match=cause):
        computed(definition, *arrays)
