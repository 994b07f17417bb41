"""These functions measure and select boxes, for the references of the detection ops.

A box is [x1, y1, x2, y2] on the last axis. `pixel` is 1 where a box includes its far edge, and else 0.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from twinfer.runtime.deadline import poll_deadline
from twinfer.runtime.dtypes import DType
from twinfer.runtime.op import Operand
from twinfer.runtime.ops.samples import Feed
from twinfer.runtime.shapes import Dim, require, same_shape

IouFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]

TIES = "Of equal scores the first wins, and a NaN score is never selected."


def measure_boxes(boxes: np.ndarray, pixel: float) -> np.ndarray:
    return boxes[..., 2:] - boxes[..., :2] + pixel


def compute_iou(a: np.ndarray, b: np.ndarray, pixel: float = 0, subpixel: bool = False) -> np.ndarray:
    """Return the intersection over union. With `subpixel`, boxes less than `pixel` apart intersect too."""
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    shared = np.where((sides >= (-pixel if subpixel else 0)).all(-1), (sides + pixel).prod(-1), 0)
    return np.where(
        shared > 0, shared / (measure_boxes(a, pixel).prod(-1) + measure_boxes(b, pixel).prod(-1) - shared), 0
    )


def decode_boxes(anchors: np.ndarray, deltas: np.ndarray, pixel: float, most: float = np.inf) -> np.ndarray:
    """Shift each centre by a share of the size, and scale the size by a logarithm of at most `most`."""
    size = measure_boxes(anchors, pixel)
    centre = anchors[..., :2] + size * (0.5 + deltas[..., :2])
    half = size * np.exp(np.minimum(deltas[..., 2:], most)) / 2
    return np.concatenate([centre - half, centre + half - pixel], -1)


def clip_boxes(boxes: np.ndarray, width: float, height: float) -> np.ndarray:
    return np.maximum(np.minimum(boxes, [width, height] * 2), 0)


def round_to_f32(threshold: float) -> float:
    """Return a threshold as the file meant it: its text stands for an f32."""
    return float(np.float32(threshold))


def rank_scores(scores: np.ndarray, eligible: Any = True, most: int = -1) -> np.ndarray:
    """Return the positions of the best eligible scores, best first. A negative `most` is no limit."""
    candidates = np.flatnonzero(eligible & ~np.isnan(scores))
    return candidates[np.argsort(-scores[candidates], kind="stable")][: most if most >= 0 else None]


def run_nms(
    boxes: np.ndarray,
    order: np.ndarray,
    limit: float,
    measure: IouFunction = compute_iou,
    most: int = -1,
    eta: float = 1,
    inclusive: bool = False,
) -> np.ndarray:
    """Return the positions that greedy non-maximum suppression (NMS) keeps, of those in `order`.

    A box goes if its IoU with any kept box exceeds the limit or, with `inclusive`, reaches it. Each kept box
    multiplies a limit above 0.5 by `eta`, and the lower limit then holds against the earlier boxes too.
    """
    kept: list[int] = []
    highest = np.zeros(len(order))
    while len(order) and len(kept) != most:
        poll_deadline()
        kept.append(order[0])
        if eta < 1 and limit > 0.5:
            limit *= eta
        highest = np.fmax(highest[1:], measure(boxes[order[0]], boxes[order[1:]]))
        stays = exceeds(limit, highest) if inclusive else ~exceeds(highest, limit)
        order, highest = order[1:][stays], highest[stays]
    return np.array(kept, int)


def exceeds(value: Any, limit: Any) -> np.ndarray:
    """Compare in f32, so that an IoU of a tenth does not exceed a limit of 0.1."""
    return np.asarray(np.float32(value) > np.float32(limit))


def pad_rows(rows: np.ndarray, count: int, fill: float = 0) -> np.ndarray:
    """Return exactly `count` rows, dropping the last ones or adding rows of `fill`."""
    result = np.full((count, *rows.shape[1:]), fill, rows.dtype)
    result[: len(rows)] = rows[:count]
    return result


def terminate_rows(rows: np.ndarray, count: int) -> np.ndarray:
    """Return exactly `count` rows, padded with zeros, with -1 at the start of the first spare row."""
    result = pad_rows(rows, count)
    result[len(rows) : len(rows) + 1, 0] = -1
    return result


def require_shape(name: str, x: Operand, *needed: Dim | None) -> None:
    """Refuse an operand of any other shape. None stands for any size."""
    require(x.rank == len(needed), f"{name} must have rank {len(needed)}, not {x.rank}")
    full = [own if dim is None else dim for own, dim in zip(x.shape, needed, strict=True)]
    same_shape(x.shape, full, f"the shape of {name} and the one needed")


def random_boxes(*shape: int, extent: float = 1) -> Feed:
    """Return a sample's input of boxes inside a square, large enough for many to overlap."""

    def draw(rng: np.random.Generator, _: DType) -> np.ndarray:
        corners = rng.uniform(0, 0.4, (*shape, 2))
        return np.concatenate([corners, corners + rng.uniform(0.2, 0.6, corners.shape)], -1) * extent

    return Feed(draw)


def compute_rotated_iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the intersection over union of one [x, y, width, height, clockwise angle] with each of several."""
    outline = (_compute_corners(b) - complex(*a[:2])) * np.exp(-1j * a[4])
    # Pressed into `a`, an outline encloses just what the two share. It bends only where it crosses a side's line.
    half, steps = np.abs(a[2:4]) / 2, np.roll(outline, -1, 1) - outline
    crossings = [
        (sign * reach - part(outline)) / part(steps)
        for part, reach in zip((np.real, np.imag), half, strict=True)
        for sign in (-1, 1)
    ]
    shares = np.sort(np.nan_to_num(np.stack([np.zeros(outline.shape), *crossings], -1)).clip(0, 1))
    points = (outline[..., None] + steps[..., None] * shares).reshape(len(b), 20)
    points = points.real.clip(-half[0], half[0]) + 1j * points.imag.clip(-half[1], half[1])
    shared = np.abs((points.conj() * np.roll(points, -1, 1)).imag.sum(1)) / 2
    areas = np.abs(a[2] * a[3]) + np.abs(b[:, 2] * b[:, 3])
    return np.where(shared > 1e-12 * areas, shared / (areas - shared), 0)


def _compute_corners(boxes: np.ndarray) -> np.ndarray:
    x, y, width, height, angle = boxes.T[..., None]
    return x + 1j * y + (width * [-1, 1, 1, -1] + 1j * height * [-1, -1, 1, 1]) / 2 * np.exp(1j * angle)
