"""Environments, the matrix, bisect, recorded results and audit."""
