"""Phrases that both the pages and the tools' own messages use."""
