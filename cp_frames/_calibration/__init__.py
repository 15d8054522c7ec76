"""From scores to a stored calibration table and back, whatever the task."""
