"""Starts ranks from zygotes, watches them, and says why a task failed."""
