"""Long runs, and runs whose processes are killed on the way."""
