"""Quantile regression: `rq`."""
