"""A formula and a source joined: the frozen schema that turns rows into design blocks."""
