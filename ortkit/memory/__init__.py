"""Element types, DLPack, and Buffer: the owned block of memory that hooks exchange."""
