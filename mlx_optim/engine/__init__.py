"""The stages of one update. `engine.Engine.propose` shows them in order."""
