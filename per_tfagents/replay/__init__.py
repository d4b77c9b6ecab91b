"""The two prioritized buffers and what they share."""
