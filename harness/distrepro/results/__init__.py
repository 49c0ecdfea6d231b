"""Results: their model and file format, ranges of releases, merging, and the recorded ones."""
