"""Least squares on the indicator columns of factors with any number of levels, from their cross-tabulations."""
