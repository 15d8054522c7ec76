"""Prediction intervals: their scores, calibration, bounds and outcomes."""
