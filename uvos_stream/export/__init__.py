"""Exports a mask table as videos, data sets or reports. The entry point is `run.export`."""
