"""Adjustments for families of comparisons."""
