"""Routes that read a few labels after each of many prompts."""
