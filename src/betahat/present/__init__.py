"""Summaries, reports and plots. No statistics here."""
