"""The live client: the server connection and the frame sources."""
