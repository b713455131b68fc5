"""Non-linear least squares: `nls`."""
