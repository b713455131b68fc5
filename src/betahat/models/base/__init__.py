"""What all fits share, and the protocols through which a model joins it."""
