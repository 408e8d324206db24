"""Facts of a report in words."""
