"""Finds tensors that are used between an asynchronous call and its wait, whatever the timing."""
