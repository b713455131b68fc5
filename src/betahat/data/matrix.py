"""The `(y, X)` way of giving data, as a table with named columns."""

from __future__ import annotations

from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.data.columns import Categories, as_numbers
from betahat.data.convert import is_instance, to_column
from betahat.data.opening import open_source
from betahat.data.table import MappingTable, Table
from betahat.errors import DataError


def is_table(data: Any) -> bool:
    """Whether `data` has named columns, unlike a bare array."""
    return isinstance(data, dict) or hasattr(data, "columns")


def matrix_table(matrix: Any, prefix: str) -> Table:
    """A frame under its own names, or an array's columns as x1, x2, and so on."""
    if is_table(matrix):
        source = open_source(matrix)
        return source.load(source.names)
    if is_instance(matrix, "pandas", "Series") or is_instance(matrix, "polars", "Series"):
        return MappingTable({f"{prefix}1" if matrix.name in (None, "") else matrix.name: matrix})
    if is_instance(matrix, "scipy.sparse", "sparray", "spmatrix"):
        raise DataError("A sparse matrix is not supported. Give factors as columns of a table, or use .toarray().")
    try:
        array = matrix if np.ma.isMaskedArray(matrix) else np.asarray(matrix)
    except ValueError as error:
        raise DataError(f"The rows of {prefix.upper()} differ in length. Give a rectangular array.") from error
    if array.ndim not in (1, 2):
        raise DataError(
            f"Expected a formula and its data, or arrays y and X; {prefix} is a {type(matrix).__name__} "
            f"with {array.ndim} dimensions."
        )
    columns = {f"{prefix}{j + 1}": column for j, column in enumerate(array.T if array.ndim == 2 else [array])}
    return Table.of({name: to_column(column, name) for name, column in columns.items()}, len(array))


def response_and_matrix(y: Any, x: Any) -> tuple[Table, list[str], list[str], bool]:
    """One table of both, the names of y's and of X's columns, and whether X has a constant column."""
    responses, table = matrix_table(y, "y"), matrix_table(x, "x")
    if responses.size != table.size:
        raise DataError(
            f"y has {responses.size:,} rows and X has {table.size:,}. Give one row of X for each value of y."
        )
    predictors = list(table.names)
    has_constant = any(_is_constant(table, name) for name in predictors)
    names = []
    for given in responses.names:
        name = "y" if responses.names == ["y1"] and not is_table(y) else given
        while name in predictors:
            name += "_"
        names.append(name)
    return table.joined(responses, names), names, predictors, has_constant


def response_matrix(y: Any) -> tuple[Array, list[str]]:
    """Several responses as float columns, and their names."""
    if isinstance(y, np.ndarray) and y.ndim == 2 and y.dtype.kind == "f" and not np.ma.isMaskedArray(y):
        return np.asarray(y, np.float64), [f"y{j + 1}" for j in range(y.shape[1])]
    if is_instance(y, "pandas", "DataFrame") and set(y.dtypes) == {np.dtype(np.float64)}:
        return y.to_numpy(), [str(name) for name in y.columns]
    table = matrix_table(y, "y")
    return np.array([as_numbers(table.column(name), name) for name in table.names]).T, list(table.names)


def _is_constant(table: Table, name: str) -> bool:
    column = table.column(name)
    if isinstance(column, Categories) or not len(column):
        return False
    if column[0] < column[-1] or column[0] > column[-1]:
        return False
    return bool(0 != np.fmin.reduce(column) == np.fmax.reduce(column))
