"""Examines a Python, and then runs tasks on its ranks. Cases, scripts and hunts all run this way."""
