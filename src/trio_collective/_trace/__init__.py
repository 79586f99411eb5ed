"""Traces: each rank records its calls in a file, and the files are merged into one."""
