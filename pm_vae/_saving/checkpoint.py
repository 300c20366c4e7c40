"""A file that follows a running fit: one fit at a time, and only the fit that began it."""

import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock
import numpy as np
from numpy.typing import ArrayLike

from pm_vae._base.digests import same_digests
from pm_vae._base.validate import quoted, warn
from pm_vae._runners.base import Runner
from pm_vae._saving import archive, contents, verify
from pm_vae._saving.options import describe_settings
from pm_vae._variational.fit import Fit
from pm_vae._variational.origin import digests_of, initial_digests


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path, self.saved = path, contents.read(path) if path.exists() else None
        self._due, self._failing = 0.0, False

    def write(self, fit: Fit, last: bool = False) -> None:
        """At most once a second, and for at most 3% of the time. A failure does not end the fit."""
        now = time.monotonic()
        if fit.runner.process_index or (now < self._due and not last):
            return
        try:
            contents.save(fit, self.path, is_locked=True)
            self._failing = False
        except (OSError, MemoryError, ValueError) as error:
            if last or not self._failing:
                warn(
                    f"The checkpoint {str(self.path)!r} could not be written at step "
                    f"{fit.state.step:,} ({error}). The fit is unharmed: keep it with approx.save."
                )
            self._failing = True
        self._due = now + max(1.0, 30 * (time.monotonic() - now))

    def require_same_fit(self, fit: Fit, start: Mapping[str, ArrayLike], stop: int | None) -> None:
        """Compare all that decides the result, beyond the model, which has been compared."""
        saved, split = self.saved, fit.split
        assert saved is not None and split is not None
        was, now = describe_settings(saved.settings), describe_settings(fit.settings)
        is_same = {name: was[name] == now[name] for name in was} | {
            "data": split.train.fingerprint == saved.origin.train_fingerprint,
            "validation rows": saved.origin.validation_fingerprint
            in ("unknown", split.validation.fingerprint if split.validation else None),
            "start": not _changed(saved.origin.start, digests_of(start)),
            "number of steps": stop == (None if saved.course else saved.cycle.stop),
        }
        if changed := [name for name, same in is_same.items() if not same]:
            raise verify.Mismatch(f"This fit differs in its {', '.join(changed)}")
        # Not refused, since a script may draw them at random each time that it runs.
        if names := _changed(saved.origin.initial, initial_digests(fit.structure)):
            warn(
                f"The initial value of {quoted(names)} is not the one with which the checkpoint "
                f"{str(self.path)!r} began. The fit resumes; delete the file to start anew."
            )


def _changed(old: Mapping[str, np.ndarray] | None, new: Mapping[str, np.ndarray]) -> list[str]:
    if old is None:
        return []
    return sorted(old.keys() ^ new.keys()) or [n for n in old if not same_digests(old[n], new[n])]


@contextmanager
def opened(path: Path, runner: Runner) -> Iterator[Checkpoint]:
    """Hold a checkpoint for one fit. The system frees the lock if the process dies."""
    archive.require_folder(path)
    lock, is_taken = Path(f"{path.resolve()}.lock"), False
    with ExitStack() as stack:
        try:
            if runner.process_index == 0:
                stack.enter_context(filelock.FileLock(lock).acquire(blocking=False))
                stack.callback(_remove, lock)
        except filelock.Timeout:
            is_taken = True
        except OSError:
            pass  # nor can the checkpoint be written there, and that gets a warning
        if runner.gather(np.array(is_taken)).any():
            raise ValueError(
                f"The checkpoint {str(path)!r} is in use by another fit. Wait for that to end, or "
                "name another file."
            )
        try:
            yield Checkpoint(path)
        except verify.Mismatch as error:
            raise ValueError(
                f"{error}. The checkpoint {str(path)!r} is of another fit, and was left as it is. "
                "Name another file, or delete this one to start again. To train it on, use "
                "pv.load and refine."
            ) from None


def _remove(lock: Path) -> None:
    with suppress(OSError):
        lock.unlink()
