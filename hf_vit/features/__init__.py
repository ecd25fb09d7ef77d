"""From images to features: the one embedder, and the store that keeps what it gave."""
