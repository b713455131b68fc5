"""Cross-products, the triangular factor, rank and refinement. Arrays in, arrays out."""
