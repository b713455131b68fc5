"""Formula text to terms, and the evaluator of its expressions."""
