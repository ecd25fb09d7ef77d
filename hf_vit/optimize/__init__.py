"""The search for the fastest form of a model within an accuracy budget."""
