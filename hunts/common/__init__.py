"""What several hunts share."""
