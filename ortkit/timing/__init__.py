"""Timing sides in turn, and comparing their times. Knows nothing of models."""
