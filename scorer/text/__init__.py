"""The rules that turn text into spans. They do no I/O, and take the tokenizer as an argument."""
