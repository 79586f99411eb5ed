"""Merges the files that ranks have recorded into one trace, and says who was late."""
