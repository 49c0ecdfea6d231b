"""A module for each harness. Its `install` has the harness start its processes through `adopter.start`."""
