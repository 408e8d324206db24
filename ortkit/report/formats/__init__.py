"""The stored formats. Keys may be added, but never changed or removed."""
