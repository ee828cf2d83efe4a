"""Images in a chat: reading them, and the token that stands for each."""
