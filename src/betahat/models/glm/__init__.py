"""Generalised linear models: `glm`."""
