"""The normal likelihood in a vector of covariance parameters, which `lmer` and `gls` share."""
