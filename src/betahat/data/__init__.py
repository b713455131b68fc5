"""Turn any source into chunks of rows, and map a function over them."""
