"""Generalised linear mixed models: `glmer`."""
