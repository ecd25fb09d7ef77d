"""Predictions, explanations and exports."""
