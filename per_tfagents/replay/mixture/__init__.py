"""Batches that come from several buffers in fixed shares."""
