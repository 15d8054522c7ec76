"""Prediction sets: scores, per-class strategies, set kernels, p-values and model selection."""
