"""`ortkit tune`: searching for the fastest Options, with each candidate in a worker process."""
