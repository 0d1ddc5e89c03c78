"""CRF refinement, and conversion of a `MaskEstimate` to a full-size `MaskRow`."""
