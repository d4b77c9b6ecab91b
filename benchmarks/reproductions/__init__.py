"""Published results, reproduced through the real buffers and agents."""
