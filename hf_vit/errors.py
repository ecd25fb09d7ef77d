"""The error that users are meant to read."""


class HfVitError(ValueError):
    """Bad input or options. The message names the cause and the way out, in a line or two."""
