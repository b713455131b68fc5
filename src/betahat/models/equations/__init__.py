"""The user's own losses and estimating equations: `m_estimate` and `z_estimate`."""
