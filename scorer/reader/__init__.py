"""The one path from a file to rows, and from a row to the examples that are scored."""
