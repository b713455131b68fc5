"""Many fits at once: one for each group or response."""
