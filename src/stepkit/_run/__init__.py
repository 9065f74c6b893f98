"""`stepkit run`."""
