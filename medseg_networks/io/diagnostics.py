"""Intercepting a library's warnings and log records in the calling thread, for the duration of a call."""

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def capture_log_messages(*logger_names: str) -> Iterator[list[str]]:
    """Collect what the calling thread logs to the named loggers, instead of passing it to their handlers."""
    messages: list[str] = []
    thread_id = threading.get_ident()

    def filter_record(record: logging.LogRecord) -> bool:
        if threading.get_ident() != thread_id:
            return True
        messages.append(record.getMessage())
        return False

    for name in logger_names:
        logging.getLogger(name).addFilter(filter_record)
    try:
        yield messages
    finally:
        for name in logger_names:
            logging.getLogger(name).removeFilter(filter_record)


@contextmanager
def suppress_thread_warnings() -> Iterator[None]:
    """Ignore the warnings of the calling thread. `warnings.catch_warnings` would affect every thread."""
    thread_ids = {threading.get_ident()}

    class MatchesThread(type):
        def __subclasscheck__(cls, subclass: type) -> bool:
            return threading.get_ident() in thread_ids

    class ThreadWarning(Warning, metaclass=MatchesThread):
        pass

    warnings.simplefilter("ignore", ThreadWarning)
    try:
        yield
    finally:
        thread_ids.clear()
        with suppress(ValueError):  # Another thread may have replaced the list of filters.
            warnings.filters.remove(("ignore", None, ThreadWarning, None, 0))  # type: ignore[attr-defined]
