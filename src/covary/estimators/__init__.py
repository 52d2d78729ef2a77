"""The scikit-learn estimators, and column encoding."""
