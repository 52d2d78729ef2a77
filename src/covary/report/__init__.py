"""Self-contained HTML pages about fitted models."""
