"""Timeouts that the Hub's client can work with."""

from huggingface_hub import constants

# Users of a slow mirror set years, to mean no limit. httpcore2 2.19 overflows at 25 days.
LONGEST_SECONDS = 24 * 60 * 60


def cap_hub_timeouts() -> None:
    """Before a download. The environment's values outrank those that a call gives."""
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        setattr(constants, name, min(getattr(constants, name), LONGEST_SECONDS))
