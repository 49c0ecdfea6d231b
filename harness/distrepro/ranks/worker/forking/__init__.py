"""The zygote, and what makes a forked rank behave like a fresh interpreter."""
