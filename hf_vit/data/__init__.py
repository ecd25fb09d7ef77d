"""Images, labels, splits and augmentation. Finding and checking files needs no torch."""
