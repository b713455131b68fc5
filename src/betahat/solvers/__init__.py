"""The iterations behind the estimators other than least squares. Blocks in, arrays out."""
