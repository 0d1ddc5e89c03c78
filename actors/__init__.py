"""Segmentation on Ray: the batch actors, their driver and the Serve application."""
