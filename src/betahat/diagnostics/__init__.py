"""Checks of a fitted model: influence, collinearity and tests of its assumptions."""
