"""Branch and bound over independent columns, on a whole batch of nodes at a time.

A node orders its free columns by the cost of dropping them; child i drops the i-th and keeps all before it for good
(the tree of Gatu and Kontoghiorghes). So the largest subtrees have the worst bounds.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from betahat.arrays import Array
from betahat.linalg.triangular import invert_upper

_BATCH_VALUES = 150_000
_QUEUE_VALUES = 20_000_000
_MARGIN = 1e-9
"""Limits are raised by this share, so that rounding cannot prune a model that ties with the best so far."""


class _Nodes(NamedTuple):
    """Models with equally many columns still free to go, and for those the inverse Gram matrix and the slopes."""

    inverse: Array
    slopes: Array
    columns: Array
    mask: Array
    """A bit for each column in the model, free or not."""
    size: Array
    rss: Array


class _Queues:
    """The nodes that wait, by their number of free columns."""

    def __init__(self, most: int) -> None:
        self._parts: list[list[_Nodes]] = [[] for _ in range(most + 1)]
        self._free = np.arange(most + 1)
        self._lengths = np.zeros(most + 1)

    def __bool__(self) -> bool:
        return bool(self._lengths.any())

    def share(self) -> float:
        """Of all subsets, those that the waiting nodes stand for."""
        return float(self._lengths @ 2.0 ** (self._free - self._free[-1]))

    def push(self, nodes: _Nodes) -> None:
        count, free = nodes.slopes.shape
        self._parts[free].append(nodes)
        self._lengths[free] += count

    def pop(self) -> _Nodes:
        # Working from the top makes large batches; working from the bottom frees memory.
        crowded = self._lengths @ self._free**2 > _QUEUE_VALUES
        free = int(np.flatnonzero(self._lengths)[0 if crowded else -1])
        wanted, parts, batch, count = max(1, _BATCH_VALUES // free**2), self._parts[free], [], 0
        while parts and count < wanted:
            batch.append(parts.pop())
            count += len(batch[-1].rss)
        self._lengths[free] -= count
        nodes = batch[0] if len(batch) == 1 else _Nodes(*map(np.concatenate, zip(*batch, strict=True)))
        if count <= 2 * wanted:
            return nodes
        self.push(_Nodes(*(values[wanted:] for values in nodes)))
        return _Nodes(*(values[:wanted] for values in nodes))


def search_columns(triangle: Array, limits: Array | None, report: Callable[[float], None]) -> list[int]:
    """Bit masks of the best subset of each size, where its RSS is under that size's limit.

    `triangle` is R of the columns and the response. Without `limits`, every size gets a subset.
    """
    count, root = len(triangle) - 1, invert_upper(triangle[:-1, :-1])
    inverse = root @ root.T
    slopes, least = root @ triangle[:-1, -1], triangle[-1, -1] ** 2
    top = (inverse, slopes, np.arange(count), 2**count - 1, count, least)
    # Every node's inverse is at most this diagonal matrix, so dropping columns costs at least Σ slope² / cap.
    spreads = np.sqrt(inverse.diagonal())
    caps = inverse.diagonal() * np.linalg.eigvalsh(inverse / np.outer(spreads, spreads))[-1]
    queues, limits = _Queues(count), np.full(count + 1, np.inf) if limits is None else limits * (1 + _MARGIN)
    queues.push(_Nodes(*(np.array([values]) for values in top)))
    found, limits[count] = {0: 0, count: 2**count - 1}, min(limits[count], least)
    for mask, rss in _backward_path(inverse, slopes, least):
        if rss < limits[size := mask.bit_count()]:
            limits[size], found[size] = rss, mask
    while queues:
        report(1 - queues.share())
        for children in _expand(queues.pop(), caps, limits, found):
            queues.push(children)
    return list(found.values())


def _backward_path(inverse: Array, slopes: Array, rss: float) -> Iterator[tuple[int, float]]:
    """Backward elimination, whose models give bounds that are often the optima already."""
    columns = list(range(len(slopes)))
    mask = 2 ** len(columns) - 1
    while len(columns) > 1:
        costs = slopes[columns] ** 2 / inverse.diagonal()[columns]
        dropped = columns.pop(int(costs.argmin()))
        multiples = inverse[dropped] / inverse[dropped, dropped]
        inverse, slopes = inverse - multiples[:, None] * inverse[dropped], slopes - multiples * slopes[dropped]
        mask, rss = mask ^ 1 << dropped, rss + costs.min()
        yield mask, rss


def _expand(nodes: _Nodes, caps: Array, limits: Array, found: dict[int, int]) -> Iterator[_Nodes]:
    """Record the nodes' children in `limits` and `found`, and give those whose own subtrees may still win."""
    free = nodes.slopes.shape[1]
    variances = nodes.inverse.diagonal(axis1=1, axis2=2).copy()
    costs = nodes.slopes**2 / variances
    order = np.argsort(-costs, axis=1)
    rss = nodes.rss[:, None] + np.take_along_axis(costs, order, axis=1)
    for row in np.flatnonzero(rss[:, -1] < limits[nodes.size - 1]).tolist():
        if rss[row, -1] < limits[size := int(nodes.size[row]) - 1]:
            limits[size], found[size] = rss[row, -1], int(nodes.mask[row] ^ 1 << nodes.columns[row, order[row, -1]])
    ceilings = np.maximum.accumulate(limits[::-1])[::-1]
    places, parents = np.nonzero((rss[:, :-1] < ceilings[nodes.size[:, None] - free + np.arange(free - 1)]).T)

    # A second look, at what dropping each further column would cost, spares building most children's matrices.
    dropped, rss = order[parents, places], rss[parents, places]
    pivot_rows = nodes.inverse[parents, dropped]
    multiples = pivot_rows / variances[parents, dropped][:, None]
    slopes = nodes.slopes[parents] - multiples * nodes.slopes[parents, dropped][:, None]
    later = np.argsort(order, axis=1)[parents] > places[:, None]
    squares = np.where(later, slopes**2, np.inf)
    singly = np.sort(squares / np.where(later, variances[parents] - multiples * pivot_rows, 1), axis=1)
    together = np.sort(squares / caps[nodes.columns][parents], axis=1).cumsum(axis=1)
    further = np.maximum(singly, together)
    limits_below = limits[np.maximum(np.arange(len(limits))[:, None] - 2 - np.arange(free), 0)]
    alive = np.flatnonzero((rss[:, None] + further < limits_below[nodes.size[parents]]).any(axis=1))

    places, parents, dropped, rss = places[alive], parents[alive], dropped[alive], rss[alive]
    in_order = order[parents]
    slopes, multiples, pivot_rows = (values[alive[:, None], in_order] for values in (slopes, multiples, pivot_rows))
    columns, row_starts = nodes.columns[parents[:, None], in_order], (parents[:, None] * free + in_order) * free
    masks, sizes = nodes.mask[parents] ^ 1 << nodes.columns[parents, dropped], nodes.size[parents] - 1
    for start, stop in pairwise([*np.flatnonzero(np.diff(places, prepend=-1)).tolist(), len(alive)]):
        rows = slice(start, stop)
        left = rows, slice(places[start] + 1, None)
        inverse = nodes.inverse.take(row_starts[left][:, :, None] + in_order[left][:, None])
        inverse -= multiples[left][:, :, None] * pivot_rows[left][:, None]
        yield _Nodes(inverse, slopes[left].copy(), columns[left].copy(), masks[rows], sizes[rows], rss[rows])
