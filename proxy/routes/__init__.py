"""The requests that the proxy answers itself, one module for each kind."""
