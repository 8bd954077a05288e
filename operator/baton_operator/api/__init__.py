"""The `InferenceService` resource: its spec, validation rules, CRD and names."""
