"""Video input: discovery, the timestamp index, frame-accurate decoding and cut detection."""
