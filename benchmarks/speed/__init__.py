"""Speed and memory, against stock TF-Agents and other libraries. `make bench` runs them all."""
