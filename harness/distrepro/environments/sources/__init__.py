"""Where packages come from: indexes and git repositories, and the user's settings for pip and uv."""
