"""`scoreproxy-score`: adds scores to the rows of a data set, on one machine or on Ray."""
