"""`scoreproxy-check`: proves the scorer on the user's own machine, and beside their server."""
