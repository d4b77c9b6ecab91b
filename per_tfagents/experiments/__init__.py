"""Whole runs, as the commands start them: configuration, loops, folders and reports."""
