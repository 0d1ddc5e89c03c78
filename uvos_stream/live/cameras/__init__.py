"""RTSP camera input, used by both the server and the client."""
