"""`baton simulate`: a trace replayed through the autoscaler, against a model of the workers."""
