"""Risk control: thresholds for decisions whose error rate is bounded, and their outcomes."""
