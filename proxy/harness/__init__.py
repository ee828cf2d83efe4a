"""Models for lm-eval, lighteval and OpenCompass, on a file or on a server."""
