"""All policy: the default model, the choice of method, and which models are compared."""
