"""The `redact` format. It fails closed: given uncertain masks, it hides more or raises an error."""
