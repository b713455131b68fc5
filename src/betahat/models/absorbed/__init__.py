"""Linear and generalised linear models with absorbed effects: `y ~ x | firm + year`."""
