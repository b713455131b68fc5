"""Linear functions of the coefficients, and all that is built on them."""
