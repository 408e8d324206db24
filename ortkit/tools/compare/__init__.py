"""`ortkit compare`: whether B is faster than A, how sure that is, and whether they agree."""
