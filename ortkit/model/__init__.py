"""Finding and reading model files, and indexing, sorting, inlining and cutting their graphs."""
