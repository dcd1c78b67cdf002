"""Predicts a run's peak memory from the shapes of its lazy graph, and makes the run fit a limit."""
