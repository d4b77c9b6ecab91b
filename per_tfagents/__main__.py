"""`python -m per_tfagents COMMAND`."""

from per_tfagents.cli.main import run

run()
