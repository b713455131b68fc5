"""One file of scenarios for each family of models. `harness.families` says what a file holds."""
