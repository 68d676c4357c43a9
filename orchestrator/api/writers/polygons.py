"""Converts a binary mask to polygons without holes, for the formats that cannot represent a hole.

The conversion is lossless. Edges follow pixel boundaries, and each hole is joined to the exterior by a slit
between two pixel columns. OpenCV's contours pass through pixel centres, so pycocotools would erode them.

A link joins two adjacent pixels of a region. A boundary or a slit runs wherever there is no link.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

_INSET_DIVISOR = 10


class Polygons(NamedTuple):
    """One clockwise polygon for each 4-connected region."""

    corners: np.ndarray
    """The vertices [N, 2] of all polygons, as x and y. The top left pixel spans 0 to 1."""
    inward_signs: np.ndarray
    """The direction [N, 2] from each vertex into its region, as -1 or 1."""
    offsets: np.ndarray
    """The index [polygon_count + 1] of each polygon's first vertex, followed by N."""

    def compute_inset_points(self) -> np.ndarray:
        """Returns the vertices [N, 2], moved a tenth of a pixel into their region.

        LabelMe and Ultralytics truncate coordinates and fill the outline too, and pycocotools samples pixel
        centres. Both rules give the original pixels for these points, and no polygon touches itself.
        """
        return (_INSET_DIVISOR * self.corners + self.inward_signs) / _INSET_DIVISOR

    def split_points(self, points: np.ndarray) -> Iterator[np.ndarray]:
        """Yields the rows of `points` [N, ...] that belong to each polygon."""
        return (points[start:stop] for start, stop in itertools.pairwise(self.offsets.tolist()))

    def compute_areas(self) -> np.ndarray:
        """Returns each polygon's pixel count, as the integral of x dy along its boundary."""
        x, y = self.corners.T
        next_y = np.roll(y, -1)
        next_y[self.offsets[1:] - 1] = y[self.offsets[:-1]]
        return np.add.reduceat(x * (next_y - y), self.offsets[:-1])

    def compute_boxes(self) -> np.ndarray:
        """Returns each polygon's left, top, width and height [polygon_count, 4]."""
        minimum, maximum = (
            reduction.reduceat(self.corners, self.offsets[:-1]) for reduction in (np.minimum, np.maximum)
        )
        return np.hstack([minimum, maximum - minimum])


def trace_polygons(binary_mask: np.ndarray) -> Polygons:
    """Returns the polygons of the true pixels of `binary_mask` [H, W]."""
    left, top, width, height = cv2.boundingRect(np.ascontiguousarray(binary_mask).view(np.uint8))
    pixels = np.pad(binary_mask[top : top + height, left : left + width], 1)
    horizontal_links = pixels[:, :-1] & pixels[:, 1:]
    _cut_slits(pixels, horizontal_links)
    corners, inward_signs, is_convex = _find_vertices(pixels, horizontal_links, pixels[:-1] & pixels[1:])
    order, offsets = _list_cycles(_find_successors(corners, inward_signs, is_convex))
    return Polygons(corners[order] + (left, top), inward_signs[order], offsets)


def _find_true_indices(flags: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Equals `np.nonzero(flags)`, which is several times slower for two dimensions."""
    return np.divmod(np.flatnonzero(flags), flags.shape[1])


def _cut_slits(pixels: np.ndarray, horizontal_links: np.ndarray) -> None:
    """Removes `horizontal_links` from each hole's first pixel upwards, as far as the next boundary.

    That boundary is the exterior or a hole that starts higher, so the slits never disconnect a region.
    """
    _, labels = cv2.connectedComponents((~pixels).view(np.uint8), connectivity=8)
    # A hole's first pixel in row-major order has region pixels to its left and above it.
    rows, columns = _find_true_indices(~pixels[1:, 1:] & pixels[1:, :-1] & horizontal_links[:-1])
    unique_labels, first_indices = np.unique(labels[rows + 1, columns + 1], return_index=True)
    first_indices = first_indices[unique_labels != labels[0, 0]]
    rows, columns = rows[first_indices], columns[first_indices]
    while len(rows):
        horizontal_links[rows, columns] = False
        is_linked_above = horizontal_links[rows - 1, columns]
        rows, columns = rows[is_linked_above] - 1, columns[is_linked_above]


def _find_vertices(
    pixels: np.ndarray, horizontal_links: np.ndarray, vertical_links: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the corners [N, 2], inward signs [N, 2] and convexity [N] of all vertices, in no order.

    Four pixels meet at a corner. Unless all are linked, a pixel has a convex vertex there if it is linked to
    neither of its two neighbours, and a concave vertex if it is linked to both.
    """
    is_boundary = pixels[:-1, :-1] | pixels[:-1, 1:] | pixels[1:, :-1] | pixels[1:, 1:]
    is_boundary &= ~(horizontal_links[:-1] & horizontal_links[1:])
    y, x = _find_true_indices(is_boundary)
    corners, inward_signs, is_convex = [], [], []
    for dx, dy in itertools.product((0, 1), repeat=2):
        has_horizontal_link = horizontal_links[y + dy, x]
        is_vertex = pixels[y + dy, x + dx] & (has_horizontal_link == vertical_links[y, x + dx])
        corners.append(np.column_stack([x[is_vertex], y[is_vertex]]))
        inward_signs.append(np.full(corners[-1].shape, (2 * dx - 1, 2 * dy - 1), np.int8))
        is_convex.append(~has_horizontal_link[is_vertex])
    return np.concatenate(corners), np.concatenate(inward_signs), np.concatenate(is_convex)


def _find_successors(corners: np.ndarray, inward_signs: np.ndarray, is_convex: np.ndarray) -> np.ndarray:
    """Returns the index [N] of the next vertex in clockwise order.

    Inset edges never touch, so the sorted vertices of a row or a column are the ends of its edges, in pairs.
    """
    x, y = (2 * corners + (inward_signs > 0)).T
    starts_horizontal_edge = (inward_signs[:, 0] == inward_signs[:, 1]) == is_convex
    successors = np.empty(len(corners), np.int64)
    for keys, starts_edge in ((y << 32 | x, starts_horizontal_edge), (x << 32 | y, ~starts_horizontal_edge)):
        edges = np.argsort(keys).reshape(-1, 2)
        is_start = starts_edge[edges]
        successors[edges[is_start]] = edges[~is_start]
    return successors


def _list_cycles(successors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices [N] of the permutation `successors` cycle by cycle, and the cycles' offsets."""
    order = np.empty_like(successors)
    order_view, successor_view = order.data, successors.data  # These index faster than arrays.
    is_visited, offsets, position = bytearray(len(successors)), [0], 0
    index = 0
    while (index := is_visited.find(0, index)) >= 0:
        while not is_visited[index]:
            is_visited[index], order_view[position] = 1, index
            index, position = successor_view[index], position + 1
        offsets.append(position)
    return order, np.array(offsets)
