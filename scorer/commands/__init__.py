"""What `scoreproxy-compare` and `scoreproxy-score` share."""
