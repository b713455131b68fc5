"""The estimators and their fits."""

# From deep within our own imports this takes a third longer, where CPython keeps mapping and unmapping its stack.
import scipy.linalg  # noqa: F401
