"""Puts the results into words, tables and charts. It reads nothing but the results."""
