"""Choosing terms and transforms."""
