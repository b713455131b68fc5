"""Generalised least squares: `gls`."""
