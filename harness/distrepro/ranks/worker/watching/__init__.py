"""Watches the code that a rank runs: its collectives, its races and its imports."""
