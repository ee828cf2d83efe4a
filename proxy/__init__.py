"""All of scoreproxy's HTTP. Never loads a model."""
