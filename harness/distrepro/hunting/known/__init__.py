"""The bugs that a hunt has met before, and how it knows one again."""
