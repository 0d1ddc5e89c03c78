"""Protocol constants shared by the live server and its clients."""

import re

DEFAULT_SERVER_URL = "http://127.0.0.1:8000"
MAX_MESSAGE_BYTES = 16 * 2**20  # Ray Serve closes a WebSocket that sends a larger message.
TOKEN_VARIABLE = "UVOS_TOKEN"
NAME_PATTERN = re.compile(r"\w[\w.-]{0,63}")
NAME_RULE = "A name is a letter or digit, then up to 63 letters, digits, `_`, `.` or `-`."
