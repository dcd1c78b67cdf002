"""Paths, selectors, and the walk over a model."""
