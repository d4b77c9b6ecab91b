"""`python -m per_tfagents COMMAND`."""

from per_tfagents.cli import run

run()
