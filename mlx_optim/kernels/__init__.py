"""From a rule to device code. `executor` runs a `step`, on the path that `paths` chooses."""
