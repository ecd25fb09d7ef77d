"""Why a model answered as it did: evidence, attention, and their pictures."""
