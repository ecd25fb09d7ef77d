"""Reading checkpoints in any supported format, and saving and publishing ours."""
