"""Mask quality metrics: the DAVIS measures J and F, flicker and id switches."""
