"""What an item is: its fields, how a step is packed, stacked frames, and windows of steps."""
