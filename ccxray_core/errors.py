"""The exceptions raised by recording and by history queries."""


class RecordError(Exception):
    """A failure to record or read history. The message states the cause and the next step."""


class InvalidArgumentError(RecordError, ValueError):
    """An argument that is invalid whatever the history contains. The message names it and its value."""
