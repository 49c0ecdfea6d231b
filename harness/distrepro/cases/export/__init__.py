"""Turns a case into a script that needs nothing of distrepro."""
