"""The stages of one update. `update.propose` runs them in order."""
