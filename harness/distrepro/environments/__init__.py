"""Builds and keeps an environment for a release or a commit."""
