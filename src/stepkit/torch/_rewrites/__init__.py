"""Rewrites of a step that would not fit otherwise: chunks and cut graphs. The engine is unaware of them."""
