"""Readers of the file formats that people keep tables in."""
