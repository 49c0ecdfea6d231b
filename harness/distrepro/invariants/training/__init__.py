"""Holds distributed training against one process that trains on all the data."""
