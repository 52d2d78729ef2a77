"""Datasets, parameters, priors and transforms, which every model is built from."""
