"""What the user has told pip and uv."""
