"""The proxy as a process: its application, its start and its end."""
