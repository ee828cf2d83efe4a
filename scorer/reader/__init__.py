"""Reads documents and chats from the files in which data sets are published."""
