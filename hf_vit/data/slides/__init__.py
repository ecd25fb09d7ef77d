"""Whole slides: telling them from pictures, reading them by region, and cutting them into tiles."""
