"""Fitted models, which predict in the user's units."""
