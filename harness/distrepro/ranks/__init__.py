"""Runs anything on N ranks. Knows nothing of pytest or of cases."""
