"""Rows that are alone in a level. Their own effect fits them exactly, so they say nothing of the coefficients."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from betahat.arrays import Array
from betahat.linalg.crosstab import LevelColumns


def partner_sums(terms: Sequence[LevelColumns], freq: Array | None) -> tuple[Array, ...]:
    """For each term, terms - 1 x size: in each level, the sum of its rows' codes in each other term. Mergeable."""
    codes = [term.codes.astype(np.float64) for term in terms]
    return tuple(
        LevelColumns(term.codes, term.size).cross([*codes[:t], *codes[t + 1 :]], freq) for t, term in enumerate(terms)
    )


def without_singletons(counts: Sequence[Array], partners: Sequence[Array]) -> list[Array]:
    """Each level's rows, once rows that are alone in a level have been left out again and again.

    A row is left out exactly if one of its levels ends with none. No pass over the rows is needed: where a level has
    one row left, its `partner_sums` are that row's other codes.
    """
    counts, partners = [count.copy() for count in counts], [sums.copy() for sums in partners]
    suspects = [[np.flatnonzero(count == 1)] for count in counts]
    while any(suspects):
        for t, waiting in enumerate(suspects):
            if not waiting:
                continue
            levels = np.unique(np.concatenate(waiting))
            levels = levels[counts[t][levels] == 1]
            rows = np.insert(partners[t][:, levels].astype(np.intp), t, levels, axis=0)
            waiting.clear()
            for u, codes in enumerate(rows if len(levels) else ()):
                np.subtract.at(counts[u], codes, 1.0)
                for sums, other in zip(partners[u], np.delete(rows, u, axis=0), strict=True):
                    np.subtract.at(sums, codes, other.astype(np.float64))
                if u != t:
                    suspects[u].append(codes)
    return counts
