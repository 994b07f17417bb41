"""These ops of connectionist temporal classification (CTC) decode the best path, or give a labelling's loss."""

import numpy as np
import scipy

from twinfer.runtime.deadline import poll_deadline
from twinfer.runtime.dtypes import FLOATS, DType
from twinfer.runtime.op import Op, Operand, common_type, op, require_integers
from twinfer.runtime.ops.samples import Sample, fixed, given, normal
from twinfer.runtime.shapes import Dim, Shape, require, same, same_shape
from twinfer.runtime.traits import Trait

_I32, _I64 = DType.i32, DType.i64
_PATH = given(np.eye(4)[[[0, 0, 3, 0, 1, 1], [2, 3, 3, 2, 2, 1]]])
_LABELS = given([[0, 1, 1, 0, 0, 0, 0], [2, 0, 2, 0, 0, 0, 0], [1, 0, 0, 0, 0, 0, 0]], _I32)
_LOSS_INPUTS = (normal(3, 7, 5), given([7, 5, 3], _I32), _LABELS, given([4, 3, 1], _I32))


@op(1)
class CTCGreedyDecoder(Op):
    ctc_merge_repeated: bool = True

    traits = Trait.EXACT
    promoted_inputs = (0,)
    choices = "A sequence ends at the first 0 of its mask, and a tie goes to the lowest class."
    samples = (
        Sample(normal(6, 2, 3), given([[1, 1]] * 4 + [[1, 0]] * 2)),
        Sample(normal(9, 1, 2), given([[1]] * 9), ctc_merge_repeated=False),
    )

    def dtypes(self, logits: DType, mask: DType) -> DType:
        return common_type(logits, among=FLOATS)

    def shapes(self, logits: Operand, mask: Operand) -> Shape:
        steps, batch = same_shape(_check_logits(logits), mask.shape, "the leading sizes of the logits and the mask")
        return batch, steps, 1, 1

    def reference(self, logits: np.ndarray, mask: np.ndarray) -> np.ndarray:
        lengths = np.logical_and.accumulate(mask != 0).sum(axis=0)
        classes, _ = _decode(logits.swapaxes(0, 1), lengths, _choose_blank(logits), self.ctc_merge_repeated)
        return classes[:, :, None, None].astype(np.float64)


@op(6)
class CTCGreedyDecoderSeqLen(Op):
    merge_repeated: bool = True
    classes_index_type: DType = _I32
    sequence_length_type: DType = _I32

    traits = Trait.EXACT
    promoted_inputs = (0,)
    cast_inputs = ((1, _I32),)
    choices = "A tie goes to the lowest class, and a length outside the logits is an error."
    samples = (
        Sample(_PATH, given([6, 5], _I32)),
        Sample(_PATH, given([6, 0], _I32), fixed(0, _I32), merge_repeated=False),
        Sample(normal(3, 8, 3), given([8, 1, 5], _I64), fixed([1]), classes_index_type=_I64, sequence_length_type=_I64),
    )

    def dtypes(self, logits: DType, lengths: DType, blank: DType | None = None) -> list[DType]:
        common_type(logits, among=FLOATS)
        require_integers(sequence_length=lengths, blank_index=blank)
        return [
            common_type(dtype, among=(_I32, _I64)) for dtype in (self.classes_index_type, self.sequence_length_type)
        ]

    def shapes(self, logits: Operand, lengths: Operand, blank: Operand | None = None) -> list[Shape]:
        batch, steps = _check_logits(logits, blank)
        return [(batch, steps), same_shape(lengths.shape, (batch,), "the shape of the lengths and the batch")]

    def reference(self, logits: np.ndarray, lengths: np.ndarray, blank: np.ndarray | None = None) -> list[np.ndarray]:
        _check_lengths(lengths, logits.shape[1], "sequence")
        return _decode(logits, lengths, _choose_blank(logits, blank), self.merge_repeated)


@op(4)
class CTCLoss(Op):
    preprocess_collapse_repeated: bool = False
    ctc_merge_repeated: bool = False
    unique: bool = False

    choices = "A labelling that no path gives has an infinite loss. A length or a class out of range is an error."
    samples = (
        Sample(*_LOSS_INPUTS, ctc_merge_repeated=True),
        Sample(*_LOSS_INPUTS, fixed(3, _I32), ctc_merge_repeated=False),
        Sample(*_LOSS_INPUTS, preprocess_collapse_repeated=True, ctc_merge_repeated=True),
        Sample(*_LOSS_INPUTS, unique=True),
    )

    def dtypes(
        self, logits: DType, logit_lengths: DType, labels: DType, label_lengths: DType, blank: DType | None = None
    ) -> DType:
        require_integers(logit_length=logit_lengths, labels=labels, label_length=label_lengths, blank_index=blank)
        return common_type(logits, among=FLOATS)

    def shapes(
        self,
        logits: Operand,
        logit_lengths: Operand,
        labels: Operand,
        label_lengths: Operand,
        blank: Operand | None = None,
    ) -> Shape:
        require(labels.rank == 2, f"labels must have rank 2, not {labels.rank}")
        batch = same(_check_logits(logits, blank)[0], labels.shape[0], "the batches of the logits and the labels")
        for lengths in (logit_lengths, label_lengths):
            same_shape(lengths.shape, (batch,), "the shape of the lengths and the batch")
        return (batch,)

    def reference(
        self,
        logits: np.ndarray,
        logit_lengths: np.ndarray,
        labels: np.ndarray,
        label_lengths: np.ndarray,
        blank: np.ndarray | None = None,
    ) -> np.ndarray:
        _check_lengths(logit_lengths, logits.shape[1], "logit")
        _check_lengths(label_lengths, labels.shape[1], "label")
        rows = zip(scipy.special.log_softmax(logits, axis=2), logit_lengths, labels, label_lengths, strict=True)
        losses = [
            -self._compute_log_likelihood(scores[:steps], self._preprocess(row[:count]), _choose_blank(logits, blank))
            for scores, steps, row, count in rows
        ]
        return np.array(losses, np.float64)

    def _preprocess(self, labels: np.ndarray) -> np.ndarray:
        if self.unique:
            return labels[np.sort(np.unique(labels, return_index=True)[1])]
        return labels[_find_changes(labels)] if self.preprocess_collapse_repeated else labels

    def _compute_log_likelihood(self, scores: np.ndarray, target: np.ndarray, blank: int) -> float:
        """Run the forward recursion over the target with a blank before, between and after its labels."""
        chain = np.full(2 * target.size + 1, blank)
        chain[1::2] = target
        classes = scores.shape[1]
        require(((chain >= 0) & (chain < classes)).all(), f"labels and the blank must be among the {classes} classes")
        is_label = np.arange(chain.size) % 2 == 1
        may_stay = ~is_label | self.ctc_merge_repeated
        may_skip = is_label & ((chain != np.roll(chain, 2)) | (not self.ctc_merge_repeated))
        reached = np.where(np.arange(chain.size) == 0, 0.0, -np.inf)
        for step in scores:
            poll_deadline()
            shifted = np.pad(reached, (2, 0), constant_values=-np.inf)
            ways = [np.where(may_stay, reached, -np.inf), shifted[1:-1], np.where(may_skip, shifted[:-2], -np.inf)]
            reached = np.logaddexp.reduce(ways) + step[chain]
        return float(np.logaddexp.reduce(reached[-2:]))


def _check_logits(logits: Operand, blank: Operand | None = None) -> tuple[Dim, Dim]:
    require(logits.rank == 3, f"logits must have rank 3, not {logits.rank}")
    require(logits.shape[2] > 0, "logits must have at least one class")
    require(blank is None or blank.size == 1, "blank_index must be one value")
    return logits.shape[0], logits.shape[1]


def _choose_blank(logits: np.ndarray, stated: np.ndarray | None = None) -> int:
    return int(logits.shape[2] - 1 if stated is None else stated.item())


def _check_lengths(lengths: np.ndarray, most: int, what: str) -> None:
    require(((lengths >= 0) & (lengths <= most)).all(), f"each {what} length must be from 0 to {most}")


def _find_changes(classes: np.ndarray) -> np.ndarray:
    """Return where a class differs from the one before it, along the last axis."""
    return np.asarray((classes != np.roll(classes, 1, axis=-1)) | (np.arange(classes.shape[-1]) == 0))


def _decode(logits: np.ndarray, lengths: np.ndarray, blank: int, merge: bool) -> list[np.ndarray]:
    """Return each sequence's classes, padded with -1, and how many there are."""
    best = logits.argmax(axis=2)
    steps = np.arange(logits.shape[1])
    kept = (steps < lengths[:, None]) & (best != blank) & (_find_changes(best) | (not merge))
    counts = kept.sum(axis=1)
    classes = np.full(best.shape, -1)
    classes[steps < counts[:, None]] = best[kept]
    return [classes, counts]
