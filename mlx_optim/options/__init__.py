"""Declaring, checking and grouping options."""
