"""Errors from reading a model. Each starts with the variable, and gives the cause and a fix."""

from collections.abc import Iterator
from contextlib import contextmanager


class Refusal(ValueError):
    """An error that is already written for the user. Another rung may still take the model."""


class Mistake(Refusal):
    """A fault in the model itself, which no rung should pass over."""


class CoupledRows(Refusal):
    # Whether the rows are only dealt out to several terms, as events and censored cases are.
    is_split = False
    # The variable, and how it joins the rows.
    name: str = ""
    cause: str = ""

    @property
    def reason(self) -> str:
        """The clause of the message that says what is the matter."""
        return _dependence(self.name, self.cause)


def _dependence(name: str, cause: str) -> str:
    return f"the rows of {name!r} depend on each other{cause}"


def coupled_rows(name: str, cause: str) -> CoupledRows:
    error = CoupledRows(
        f"{name!r} cannot be minibatched: {_dependence(name, cause)}, so a "
        "minibatch would give a wrong answer. Make each row depend only on its own data and "
        "latent variables and on global variables; compute statistics of the data beforehand "
        "with NumPy, or use pv.sample."
    )
    error.name = name
    error.cause = cause
    return error


def coupled_groups(error: CoupledRows, group: str) -> Refusal:
    return Refusal(
        f"{error.name!r} makes the groups of {group!r} depend on each other{error.cause}, so they "
        "cannot be amortized. Give each group independent variables, given the global ones, and "
        "let each observation read only its own data and its own group. Compute statistics "
        "of the data beforehand, with NumPy. Or leave out group."
    )


@contextmanager
def blaming(name: str | None) -> Iterator[None]:
    """Turn whatever PyMC, PyTensor or NumPy raises about a variable's graph into a refusal."""
    try:
        yield
    except (Refusal, Warning, MemoryError):
        raise
    except Exception as error:
        cause = "".join(str(error).strip().splitlines()[:1])[:160] or type(error).__name__
        raise Refusal(
            f"{name!r} could not be evaluated ({cause}). Check that model.point_logps() works. If "
            "it does, take the number of rows from the data, as in x.shape[0], write this "
            "variable with simpler functions, or use pv.sample."
        ) from error
