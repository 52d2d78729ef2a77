"""Choosing experiments: active learning and Bayesian optimisation."""
