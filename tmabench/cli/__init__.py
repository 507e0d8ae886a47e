"""The command line: a file a command, which parses, calls a job and prints.

Commands import their jobs when they run, so that `--help` is instant.
"""

from tmabench.cli.app import main

__all__ = ["main"]
