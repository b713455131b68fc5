"""Least squares: `lm`."""
