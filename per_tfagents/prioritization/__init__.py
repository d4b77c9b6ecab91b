"""Pure maths: priority schemes, importance weights, schedules and losses."""
