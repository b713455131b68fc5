"""Threads, progress and random streams."""
