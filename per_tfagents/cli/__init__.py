"""The `per-tfagents` command: flags in, calls out."""
