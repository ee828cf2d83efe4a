"""`scoreproxy-compare`: how far each candidate model is from a reference."""
