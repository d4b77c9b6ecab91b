"""How errors become priorities and weights: schemes, ranks, schedules, and their state."""
