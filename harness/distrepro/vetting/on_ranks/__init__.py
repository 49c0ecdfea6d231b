"""What the redirection and the observers share on a rank. It needs only the standard library."""
