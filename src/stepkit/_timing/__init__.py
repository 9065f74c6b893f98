"""Timing of GPU and CPU work."""
