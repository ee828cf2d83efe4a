"""Gives each token that llama-server generates its log-probabilities. See docs/architecture.md."""
