"""Logging from a plain session, without the cost of importing `logging`."""

import sys


def log_info(module: str, message: str, *arguments: object) -> None:
    """A program that has not imported `logging` has no handler, so nothing is lost."""
    if "logging" in sys.modules:
        import logging

        logging.getLogger(module).info(message, *arguments, stacklevel=2)
