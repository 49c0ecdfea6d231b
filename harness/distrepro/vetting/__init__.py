"""Runs a user's own training script on CPU ranks, and finds its mistakes."""
