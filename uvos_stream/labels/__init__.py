"""Readers for ground-truth masks in common data set formats, used by training and `uvos eval`."""
