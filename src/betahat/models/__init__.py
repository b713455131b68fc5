"""The estimators and their fits."""
