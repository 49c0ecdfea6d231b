"""Runs any test or script on N ranks. Knows nothing of cases."""
