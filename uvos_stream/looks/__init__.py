"""Tracking the subject through a video: when and where the model looks."""
