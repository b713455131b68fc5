"""Instrumental variables: two-stage least squares and limited-information maximum likelihood."""
