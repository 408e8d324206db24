"""Passes that rewrite a graph, and the cache of their results."""
