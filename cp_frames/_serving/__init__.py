"""Predictions for Python and NumPy values, with no Polars query after the setup."""
