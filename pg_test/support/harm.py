"""Tells the harm that a guard prevents from every other way in which a test can fail."""

from collections.abc import Iterator
from contextlib import contextmanager


class Harm(AssertionError):
    """What a guard protects was lost. Only this lets a test pass in its run without the guard."""


@contextmanager
def no_harm(*errors: type[Exception]) -> Iterator[None]:
    """Put it around the assertion on what the guard protects, and around no status, message or precondition.

    Where the harm is that someone's statement fails, name its error: `with no_harm(SerializationFailure):`.
    """
    harmful: tuple[type[Exception], ...] = (AssertionError, *errors)
    try:
        yield
    except harmful as error:
        raise Harm(str(error)) from error
