"""Helpers for working on distrepro. They are not installed."""
