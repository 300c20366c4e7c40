"""Point estimates: declaring them in a graph, and finding them there again."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pytensor.compile import SharedVariable
from pytensor.graph.basic import Variable

from pm_vae._base import hashed
from pm_vae._base.validate import one_of
from pm_vae._graph.interpret import Interpreter
from pm_vae._graph.walk import leaves, substitute

Initializer = Callable[[np.random.Generator], np.ndarray]

_TRANSFORMS = {
    "positive": pm.distributions.transforms.log,
    "unit": pm.distributions.transforms.logodds,
    "simplex": pm.distributions.transforms.simplex,
}
_serial_numbers = itertools.count()


@dataclass(frozen=True)
class Fixed:
    """An initializer that always gives one value."""

    value: np.ndarray

    def __call__(self, rng: np.random.Generator) -> np.ndarray:
        return self.value


@dataclass(frozen=True)
class Declaration:
    """What marks a shared variable as trainable. It rides on the tag, which PyMC's clones keep.

    `role` is "weight", "bias" or "output_bias" in a network, "direct" for a linear path past it,
    "spread" for the log scale of a global variable's q, and otherwise "value".
    """

    name: str
    initializer: Initializer
    role: str = "value"
    transform: Any = None
    # For each axis the labels of its entries, if it has any, by which a later fit matches them.
    labels: Sequence[Sequence[Hashable] | None] = ()
    serial: int = field(default_factory=lambda: next(_serial_numbers))


def declare(
    name: str,
    initializer: Initializer,
    role: str = "value",
    transform: Any = None,
    labels: Sequence[Sequence[Hashable] | None] = (),
) -> SharedVariable:
    declaration = Declaration(name, initializer, role, transform, labels)
    value = np.array(initializer(np.random.default_rng(declaration.serial)), pytensor.config.floatX)
    shared = pytensor.shared(value, name=name, shape=value.shape, borrow=True)
    shared.tag.pm_vae = declaration
    return shared


def param(name: str, initial: ArrayLike, transform: Any = None) -> Variable:
    """A point estimate: a number or array that a fit optimizes, with no prior.

    Parameters
    ----------
    name : str
        Its key in ``approx.point_estimates``.
    initial : array_like
        Where every fresh fit starts, on the parameter's own scale.
    transform : {"positive", "unit", "simplex"} or a PyMC transform, optional
        A constraint. The optimizer works on the unconstrained scale.

    Returns
    -------
    TensorVariable
        The parameter on its own scale, for use in a model or an encoder.

    Examples
    --------
    >>> sigma = pv.param("sigma", 1.0, transform="positive")
    """
    if isinstance(transform, str):
        transform = _TRANSFORMS[one_of("transform", transform, _TRANSFORMS)]
    value = given = np.array(initial, "float64")
    if transform is not None:
        raw = transform.forward(pt.constant(given))
        value, back = Interpreter({})([raw, transform.backward(raw)])
        value = value if np.allclose(back, given) else np.array(np.nan)
    if not np.all(np.isfinite(value)):
        raise ValueError(
            f"The initial value of {name!r} is not finite, or not strictly inside its constraint. "
            "Give it on the parameter's own scale."
        )
    shared = declare(name, Fixed(value), transform=transform)
    return shared if transform is None else transform.backward(shared)


@dataclass(eq=False)
class Parameter:
    """One trained array. `variable` stands for it in our graphs, `origin` in the user's."""

    name: str
    variable: SharedVariable
    origin: SharedVariable
    declaration: Declaration
    # Made by pm_vae itself, so not one of the user's point estimates.
    internal: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self.variable.type.shape

    @property
    def is_declared(self) -> bool:
        """Whether it comes from `param` or a layer, rather than being any shared variable."""
        return hasattr(self.origin.tag, "pm_vae")

    @property
    def fan_in(self) -> int:
        return math.prod(self.shape[:-1])

    def constrained(self, value: np.ndarray) -> np.ndarray:
        transform = self.declaration.transform
        if transform is None:
            return np.array(value, "float64")
        return Interpreter({self.variable: value}).value(transform.backward(self.variable))


def first_weights(parameters: Iterable[Parameter], seed: int) -> dict[str, np.ndarray]:
    return {
        p.name: np.array(p.declaration.initializer(hashed.generator(seed, p.name)), "float64")
        for p in parameters
    }


class Parameters:
    """The trainable arrays of one fit, under names that are the same in every process."""

    def __init__(self, listed: Iterable[Any] = ()) -> None:
        self.found: dict[SharedVariable, Parameter] = {}
        self.listed: list[SharedVariable] = []
        for item in listed:
            shared = leaves([item]) if isinstance(item, Variable) else []
            shared = [leaf for leaf in shared if isinstance(leaf, SharedVariable)]
            if not shared or not all("float" in getattr(leaf, "dtype", "") for leaf in shared):
                raise ValueError(
                    f"more_obj_params takes floating-point shared variables, not {item!r}. "
                    "Make it with pv.param or pytensor.shared."
                )
            self.listed += shared

    def __iter__(self) -> Iterator[Parameter]:
        return iter(self.found.values())

    def copy(self) -> "Parameters":
        """One to add the weights of each q to, which leaves the model's own as they are."""
        other = Parameters(self.listed)
        other.found = dict(self.found)
        return other

    def _declaration(self, var: Variable) -> Declaration | None:
        if not isinstance(var, SharedVariable):
            return None
        if hasattr(var.tag, "pm_vae"):
            return var.tag.pm_vae
        # Recognized by name, since pytensor-ml need not be installed.
        from_layer = type(var).__name__ == "TrainableParameter"
        if not from_layer and var not in self.listed:
            return None
        value = np.array(var.get_value(), "float64")
        initializer: Initializer = Fixed(value)
        if from_layer and var.initializer is not None:
            initializer = lambda rng: var.initializer.sample(value.shape, "float64", rng)  # noqa: E731
        name = var.name or f"param_{self.listed.index(var) if var in self.listed else 0}"
        role = "weight" if value.ndim > 1 else "bias" if from_layer else "value"
        return Declaration(name, initializer, role)

    def find(self, candidates: Iterable[Variable], internal: bool = False) -> None:
        """Take in those of `candidates` that are trainable."""
        declared = [(self._declaration(var), var) for var in candidates if var not in self.found]
        new = [(declaration, var) for declaration, var in declared if declaration is not None]
        for declaration, var in sorted(new, key=lambda pair: pair[0].serial):
            taken = {parameter.name for parameter in self}
            if declaration.name in taken and declaration.role == "value":
                raise ValueError(f"Two parameters are named {declaration.name!r}. Rename one.")
            numbered = (f"{declaration.name}_{i}" for i in itertools.count(2))
            name = next(n for n in itertools.chain([declaration.name], numbered) if n not in taken)
            shape = var.get_value(borrow=True).shape
            variable = pytensor.shared(np.zeros(shape), name=name, shape=shape, borrow=True)
            self.found[var] = Parameter(name, variable, var, declaration, internal)

    def adopt(self, outputs: Sequence[Variable]) -> list[Variable]:
        """Take in the weights of a graph that pm_vae built, and return it on our variables."""
        self.find(leaves(outputs), internal=True)
        return substitute(outputs, {var: found.variable for var, found in self.found.items()})
