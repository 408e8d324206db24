"""What each command's page says: a `compose(report)` in a module named after the command."""
