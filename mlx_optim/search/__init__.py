"""Minimisation of a function of one flat vector, steered from the host. `LBFGS` is built on it."""
