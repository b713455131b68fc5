"""Robust regression: `rlm`."""
