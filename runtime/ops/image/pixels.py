"""These helpers read images at coordinates that come from data, and so may be fractional, far outside or NaN."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir.expr import INDEX, TRUE, Expr, Like
from twinfer.runtime.lowering.tensors import Tensor


class Plane(NamedTuple):
    """A plane is one channel of one image of an NCHW tensor, for lowerings. One that does not exist is all zeros."""

    x: Tensor
    image: Like
    channel: Like
    exists: Expr = TRUE

    def at(self, row: Expr, column: Expr) -> Expr:
        """Return a pixel, or 0 outside the image."""
        inside = fn.inside(row, self.x.shape[2]) & fn.inside(column, self.x.shape[3])
        return self.x.at(self.image, self.channel, row, column, where=self.exists & inside)

    def sample_bilinear(self, y: Expr, x: Expr, where: Expr) -> Expr:
        """Return a blend of four pixels, with zeros around the image, or 0 where the condition is false."""
        top, left = fn.floor(y), fn.floor(x)
        row, column = top.to(INDEX), left.to(INDEX)
        down, across = y - top, x - left
        upper, lower = (self.at(r, column) * (1 - across) + self.at(r, column + 1) * across for r in (row, row + 1))
        return fn.where(where, upper * (1 - down) + lower * down, 0)

    def sample_clamped(self, y: Expr, x: Expr, where: Expr) -> Expr:
        """Return the bilinear sample at the nearest point of the image, or 0 where the condition is false."""
        height, width = self.x.shape[2:]
        return self.sample_bilinear(fn.clamp(y, 0, height - 1), fn.clamp(x, 0, width - 1), where)


def read_pixels(images: np.ndarray, y: np.ndarray, x: np.ndarray, *leading: Any) -> np.ndarray:
    """Return `images[*leading, ..., y, x]` at whole coordinates, with 0 outside, for a reference."""
    height, width = images.shape[-2:]
    inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    if not height * width:
        images = np.zeros((*images.shape[:-2], 1, 1), images.dtype)
    rows, columns = (np.where(inside, v, 0).astype(int) for v in (y, x))
    return np.where(inside, images[(*leading, ..., rows, columns)], 0)


def sample_bilinear(images: np.ndarray, y: np.ndarray, x: np.ndarray, where: Any, *leading: Any) -> np.ndarray:
    corners = [(np.floor(y) + dy, np.floor(x) + dx) for dy, dx in np.ndindex(2, 2)]
    total = sum((1 - abs(y - r)) * (1 - abs(x - c)) * read_pixels(images, r, c, *leading) for r, c in corners)
    return np.where(where, total, 0)


def sample_clamped(images: np.ndarray, y: np.ndarray, x: np.ndarray, where: Any, *leading: Any) -> np.ndarray:
    height, width = images.shape[-2:]
    return sample_bilinear(images, np.clip(y, 0, height - 1), np.clip(x, 0, width - 1), where, *leading)
