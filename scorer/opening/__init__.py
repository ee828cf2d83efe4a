"""From a model's name to a `Model`. Only this folder chooses an engine for a name."""
