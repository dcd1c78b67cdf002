"""Options, state, and the engine that runs a rule."""
