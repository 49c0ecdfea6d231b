"""Runs cases on many releases or commits: matrix, bisect, repro and nightly."""
