"""Optimisers, stopping, checkpoints, and what a fit leaves. Nothing here chooses a model."""
