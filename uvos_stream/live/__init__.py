"""Live streaming. Data flow: API or camera -> stream -> scheduler -> segmenter -> recorder."""
