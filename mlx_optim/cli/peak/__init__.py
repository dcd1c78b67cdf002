"""Predicts the peak memory of a lazy step, by replaying its evaluation over shapes alone."""
