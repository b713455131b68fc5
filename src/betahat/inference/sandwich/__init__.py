"""Robust covariances, each written once over a model's scores."""
