"""`ortkit tune`: racing Options against each other, each in a process that may be lost."""
