"""Runs the models, and gives a number for each token and each choice."""
