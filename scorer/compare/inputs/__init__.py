"""What the command line names: the models, and the texts, chats and tasks that they read."""
