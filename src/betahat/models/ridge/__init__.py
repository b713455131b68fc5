"""Ridge regression: `ridge`."""
