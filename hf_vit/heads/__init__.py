"""From features to answers: the task, the linear probe, and calibration."""
