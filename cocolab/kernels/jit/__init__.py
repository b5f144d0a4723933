"""From a kernel to machine code that can be called, kept in memory and on disk."""
