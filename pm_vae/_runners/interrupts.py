"""Hearing a Ctrl-C that another library has swallowed, or turned into an error of its own.

Python drops an exception in JAX's hook for garbage collection, XLA wraps one in a callback, and
`pm.sample` catches it and goes on. So the key press is noted too, and raised again.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_is_pressed = False


def _note(number: int, frame: FrameType | None) -> None:
    global _is_pressed
    _is_pressed = True
    raise KeyboardInterrupt


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def raise_if_pressed() -> None:
    """Runners call this before each computation, so work ends soon after a lost Ctrl-C."""
    if _is_pressed and _is_main_thread():
        raise KeyboardInterrupt


@contextmanager
def listening() -> Iterator[None]:
    """A Ctrl-C within this block leaves it as a KeyboardInterrupt."""
    global _is_pressed
    before = signal.getsignal(signal.SIGINT)
    # Only the main thread gets signals, and a program's own handler stays in charge.
    if not _is_main_thread() or before not in (signal.default_int_handler, _note):
        yield
        return
    signal.signal(signal.SIGINT, _note)
    try:
        yield
        raise_if_pressed()
    except Exception as error:
        if _is_pressed:
            raise KeyboardInterrupt from error
        raise
    finally:
        _is_pressed = False
        signal.signal(signal.SIGINT, before)
