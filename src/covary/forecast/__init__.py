"""Forecasting dated series, one or many, with state-space models."""
