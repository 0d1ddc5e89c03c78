"""Recording of live rows as a mask table, on the server or the client."""
