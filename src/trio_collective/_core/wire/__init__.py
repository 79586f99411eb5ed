"""The wire formats. Nothing here does I/O."""
