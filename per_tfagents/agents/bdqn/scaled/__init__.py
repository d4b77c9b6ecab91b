"""BDQN with a `value_scale`. All values in this package are in units of that scale."""
