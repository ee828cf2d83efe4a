"""What clients send, the limits on it, and the errors that they get."""
