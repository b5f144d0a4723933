"""Real LLVM in a child process: what it asks, what it prints, and the objects that it makes."""
