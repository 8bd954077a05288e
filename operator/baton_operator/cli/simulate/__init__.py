"""`baton simulate`: a trace replayed through the scaling function, against a model of the workers."""
