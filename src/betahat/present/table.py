"""Make result tables. pandas is imported when the first one is made."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from betahat.present.caption import Caption

if TYPE_CHECKING:
    import pandas as pd

    from betahat.present.frame import ResultTable


def result_table(columns: Mapping[str, Any] | pd.DataFrame, index: Any, title: str, **caption: Any) -> ResultTable:
    """A DataFrame that prints itself.

    Parameters
    ----------
    columns
        Arrays by name, which are copied; or a DataFrame, which is not.
    index
        The rows' labels; None keeps those of a DataFrame.
    title
        What the numbers are, and on which scale.
    **caption
        The other fields of `Caption`, such as `facts`, `notes`, `reasons` and `level`.
    """
    from betahat.present.frame import ResultTable

    table = ResultTable(columns, index=index)
    table.caption = Caption(title, **caption)
    return table
