"""Small neural networks. Each is a function from tensor to tensor.

A layer makes its weights at its first call, when it learns the size of its input, and shares them
between later calls. A fit finds the weights in the graph, and starts them afresh from its seed.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, final

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pm_vae._base import limits
from pm_vae._base.validate import non_negative, one_of, warn_if_channels_first
from pm_vae._graph.convolution import IMAGE, RESPONSE, Convolution
from pm_vae._graph.dropout import Dropped, with_dropout
from pm_vae._graph.interpret import ShapeReader
from pm_vae._graph.recurrence import recur
from pm_vae._graph.walk import leaves
from pm_vae._model.parameters import Fixed, declare

__all__ = ["GRU", "MLP", "Conv2D", "ConvTranspose2D", "Dense", "Dropout", "LayerNorm", "Sequential"]

_Function = Callable[[Variable], Variable]
# With these, SELU keeps a mean of 0 and a variance of 1 from layer to layer.
_SELU_SCALE = 1.0507009873554805
_SELU_ALPHA = 1.6732632423543772
# This is added to the variance in a LayerNorm, so that a constant row is not divided by zero.
_VARIANCE_FLOOR = 1e-5
_ACTIVATIONS: dict[str | None, _Function] = {
    None: lambda x: x,
    "relu": lambda x: pt.switch(x > 0, x, 0),
    "elu": lambda x: pt.switch(x > 0, x, pt.expm1(pt.minimum(x, 0))),
    "leaky_relu": lambda x: pt.switch(x > 0, x, 0.01 * x),
    "selu": lambda x: _SELU_SCALE * pt.switch(x > 0, x, _SELU_ALPHA * pt.expm1(pt.minimum(x, 0))),
    "gelu": lambda x: 0.5 * x * (1 + pt.erf(x * math.sqrt(0.5))),
    "mish": lambda x: x * pt.tanh(pt.softplus(x)),
    "silu": lambda x: x * pt.sigmoid(x),
    "tanh": pt.tanh,
    "sigmoid": pt.sigmoid,
    "softplus": pt.softplus,
}


def _activation(activation: str | _Function | None) -> _Function:
    if callable(activation):
        return activation
    return _ACTIVATIONS[one_of("activation", activation, _ACTIVATIONS)]


def _lengths(name: str, x: Variable, count: int) -> tuple[int, ...]:
    """The lengths of the last axes, which pm.Data and dims keep out of the static type."""
    if None not in x.type.shape[-count:]:
        return x.type.shape[-count:]
    try:
        return ShapeReader({}).shape(x)[-count:]
    except KeyError:
        raise ValueError(
            f"{name!r} cannot tell the size of its input. Give the placeholder a static shape, "
            "as in pt.tensor('x', shape=(None, 784))."
        ) from None


class _Layer(ABC):
    def __init__(self, size: int, activation: str | _Function | None, init: str, name: str) -> None:
        self._size = size
        self._name = name
        self._glorot = one_of("init", init, ("auto", "glorot")) == "glorot"
        self._fits_mean = activation in (None, "sigmoid") and not self._glorot
        self._activation = _activation(activation)
        self._weights: list[Variable] = []
        self._input_size = 0

    @property
    def params(self) -> list[Variable]:
        """The weight and the bias, as shared variables, once the layer has been called."""
        return list(self._weights)

    def __call__(self, x: Variable | np.ndarray) -> Variable:
        x = pt.as_tensor(x)
        return self._activation(self._linear(x))

    @abstractmethod
    def _linear(self, x: Variable) -> Variable: ...

    def _declare(self, input_size: int, shape: tuple[int, ...]) -> list[Variable]:
        if not self._weights:
            limits.require_room_for(f"{self._name}.weight", shape)
            if self._glorot:
                limit = math.sqrt(6 / (math.prod(shape[:-2]) * sum(shape[-2:])))
            else:
                limit = math.sqrt(3 * self._size / math.prod(shape))
            role = "output_bias" if self._fits_mean else "bias"
            self._input_size = input_size
            self._weights = [
                declare(
                    f"{self._name}.weight", lambda r: r.uniform(-limit, limit, shape), "weight"
                ),
                declare(f"{self._name}.bias", Fixed(np.zeros(self._size)), role),
            ]
        if input_size != self._input_size:
            raise ValueError(
                f"{self._name!r} was first called on inputs of size {self._input_size}, and now on "
                f"size {input_size}. Make a separate network for each."
            )
        return self._weights


@final
class Dense(_Layer):
    """A fully connected layer on the last axis: ``activation(x @ weight + bias)``.

    Parameters
    ----------
    size : int
        The number of outputs.
    activation : str or callable, optional
        "relu", "leaky_relu", "elu", "selu", "gelu", "silu", "mish", "tanh", "sigmoid" or
        "softplus".
    init : {"auto", "glorot"}
        "auto" draws weights of variance 1 / fan-in, and starts a bias that feeds a likelihood at
        the data's mean. "glorot" starts as Keras does, with variance 2 / (fan-in + fan-out) and
        a zero bias, for porting a script whose learning rate was chosen for that.
    name : str
        The prefix of its weights in ``approx.point_estimates``.
    """

    def __init__(
        self,
        size: int,
        activation: str | _Function | None = None,
        *,
        init: str = "auto",
        name: str = "dense",
    ) -> None:
        super().__init__(limits.size("size", size), activation, init, name)

    def _linear(self, x: Variable) -> Variable:
        if x.ndim < 2:
            raise ValueError(
                f"{self._name!r} needs an input of shape (rows, features), but got {x.ndim} "
                "dimension(s). For one number per row, pass x[:, None]."
            )
        (input_size,) = _lengths(self._name, x, 1)
        weight, bias = self._declare(input_size, (input_size, self._size))
        return pt.dot(x, weight) + bias


def _pair(name: str, value: object, minimum: int = 1) -> tuple[int, int]:
    values = tuple(value) if isinstance(value, Sequence) else (value, value)
    if len(values) != 2:
        raise ValueError(f"{name} must be one number or two, not {value!r}.")
    return limits.size(name, values[0], minimum), limits.size(name, values[1], minimum)


class _Convolutional(_Layer):
    def __init__(
        self,
        channels: int,
        kernel_size: int | tuple[int, int],
        stride: int | tuple[int, int] = 1,
        padding: str | int | tuple[int, int] = "valid",
        activation: str | _Function | None = None,
        *,
        channels_first: bool = False,
        init: str = "auto",
        name: str = "conv",
    ) -> None:
        super().__init__(limits.size("channels", channels), activation, init, name)
        self._kernel = _pair("kernel_size", kernel_size)
        self._stride = _pair("stride", stride)
        if isinstance(padding, str):
            one_of("padding", padding, ("valid", "same"))
        self._same = padding == "same"
        self._padding = (0, 0) if isinstance(padding, str) else _pair("padding", padding, 0)
        self._channels_first = channels_first

    def _linear(self, x: Variable) -> Variable:
        if x.ndim != 4:
            raise ValueError(
                f"{self._name!r} needs images with 4 dimensions (rows, height, width, channels), "
                f"but got {x.ndim}. For grey images, pass x[..., None]."
            )
        if self._channels_first:
            x = x.transpose(0, 2, 3, 1)
        *area, channels = _lengths(self._name, x, 3)
        y = self._convolve(x, area, channels)
        if min(y.type.shape[1:3]) < 1:
            raise ValueError(
                f"The kernel of {self._name!r} does not fit an image of {area[0]} by {area[1]}. If "
                "the channels come before the height and width, pass channels_first=True."
            )
        # A hidden layer may well be that flat, so only the data is judged.
        if not any(hasattr(leaf.tag, "pm_vae") for leaf in leaves([x])):
            warn_if_channels_first(self._name, area[0], area[1], channels)
        return y.transpose(0, 3, 1, 2) if self._channels_first else y

    @abstractmethod
    def _convolve(self, x: Variable, area: list[int], channels: int) -> Variable: ...

    def _op(self, wanted: int, image: list[int], kernel: tuple[int, ...]) -> Convolution:
        padding = []
        response = []
        for length, window, stride, zeros in zip(image, self._kernel, self._stride, self._padding):
            if self._same:
                n_outputs = math.ceil(length / stride)
                extra = max((n_outputs - 1) * stride + window - length, 0)
            else:
                extra = 2 * zeros
            padding.append((extra // 2, extra - extra // 2))
            response.append(max((length + extra - window) // stride + 1, 0))
        sizes = ((None, *image, kernel[2]), kernel, (None, *response, kernel[3]))
        return Convolution(wanted, sizes, self._stride, (padding[0], padding[1]))


@final
class Conv2D(_Convolutional):
    """A two-dimensional convolution (a cross-correlation, as in other libraries) and a bias.

    Its weight has the shape (height, width, input channels, output channels).

    Parameters
    ----------
    channels : int
        The number of output channels.
    kernel_size, stride : int or pair of int
    padding : "valid", "same", int or pair of int
        Zeros around the image. "same" makes the output the input's size divided by the stride.
    activation : str or callable, optional
        As for `Dense`.
    channels_first : bool
        Images are (rows, channels, height, width) rather than (rows, height, width, channels).
    init : {"auto", "glorot"}
        As for `Dense`.
    name : str
        The prefix of its weights in ``approx.point_estimates``.
    """

    def _convolve(self, x: Variable, area: list[int], channels: int) -> Variable:
        shape = (*self._kernel, channels, self._size)
        weight, bias = self._declare(channels, shape)
        return self._op(RESPONSE, area, shape)(x, weight) + bias


@final
class ConvTranspose2D(_Convolutional):
    """The adjoint of `Conv2D` and a bias, which enlarges images. It takes the same parameters.

    A side of length n becomes ``(n - 1) * stride + kernel_size - 2 * padding``, or ``n * stride``
    with ``padding="same"``. Its weight has the shape (height, width, output channels, input
    channels).
    """

    def _convolve(self, x: Variable, area: list[int], channels: int) -> Variable:
        shape = (*self._kernel, self._size, channels)
        weight, bias = self._declare(channels, shape)
        image = [
            n * s if self._same else max((n - 1) * s + k - 2 * p, 0)
            for n, k, s, p in zip(area, self._kernel, self._stride, self._padding)
        ]
        return self._op(IMAGE, image, shape)(weight, x) + bias


@final
class GRU:
    """A gated recurrent layer (Cho and others 2014), whose first state is zero.

    ``gru(x)`` takes (rows, steps, inputs) and gives (rows, steps, size). In ``gru(x, mask)``, the
    state passes unchanged through the steps where the mask, by (rows, steps), is false.

    Parameters
    ----------
    size : int
        The size of the state, which is the output at each step.
    backwards : bool
        Read from the last step to the first. The outputs stay in the order of the steps.
    name : str
        The prefix of its weights in ``approx.point_estimates``.
    """

    def __init__(self, size: int, *, backwards: bool = False, name: str = "gru") -> None:
        self._size, self._backwards, self._name = limits.size("size", size), backwards, name
        # Each gives the reset gate, the update gate and the candidate, side by side.
        self._of_input = Dense(3 * self._size, lambda x: x, name=f"{name}.input")
        self._of_state = Dense(3 * self._size, lambda x: x, name=f"{name}.state")

    @property
    def params(self) -> list[Variable]:
        """The weights and biases, as shared variables, once the layer has been called."""
        return [*self._of_input.params, *self._of_state.params]

    def __call__(
        self, x: Variable | np.ndarray, mask: Variable | np.ndarray | None = None
    ) -> Variable:
        tensor, size = pt.as_tensor(x), self._size
        if tensor.ndim != 3:
            raise ValueError(
                f"{self._name!r} needs an input of shape (rows, steps, inputs), but got "
                f"{tensor.ndim} dimension(s). For one number per step, pass x[..., None]."
            )
        driven = self._of_input(tensor)
        drive, state = (pt.tensor(dtype=driven.dtype, shape=(None, n)) for n in (3 * size, size))
        sequences, own = {drive: driven.swapaxes(0, 1)}, self._of_state(state)
        gates = pt.sigmoid(drive[:, : 2 * size] + own[:, : 2 * size])
        candidate = pt.tanh(drive[:, 2 * size :] + gates[:, :size] * own[:, 2 * size :])
        following = state + gates[:, size:] * (candidate - state)
        if mask is not None:
            is_read = pt.tensor(dtype="bool", shape=(None,))
            sequences[is_read] = pt.as_tensor(mask).astype("bool").T
            following = pt.switch(is_read[:, None], following, state)
        start = pt.zeros((tensor.shape[0], size))
        return recur(sequences, {state: start}, [following], self._backwards)[0].swapaxes(0, 1)


@final
class Dropout:
    """In training steps, sets each entry to zero with probability `rate`, and scales up the rest.

    Everywhere else it does nothing: in validation, in the methods of a result, and in PyMC's own
    functions. Its input has the rows first.

    Parameters
    ----------
    rate : float
        From 0 to below 1.
    """

    def __init__(self, rate: float = 0.1) -> None:
        self._rate = non_negative("The dropout rate", rate)
        if self._rate >= 1:
            raise ValueError(f"The dropout rate must be below 1, not {rate!r}.")

    def __call__(self, x: Variable | np.ndarray) -> Variable:
        tensor = pt.as_tensor(x)
        if "float" not in tensor.dtype:
            tensor = tensor.astype(pytensor.config.floatX)
        shape = _lengths("Dropout", tensor, tensor.ndim - 1) if tensor.ndim > 1 else ()
        if not self._rate:
            return tensor
        return with_dropout(tensor, Dropped(self._rate, tuple(shape)))


@final
class LayerNorm:
    """Standardizes along the last axis, and then applies a learned gain and bias.

    Unlike batch normalization it keeps the rows independent, as a model must.

    Parameters
    ----------
    name : str
        The prefix of its weights in ``approx.point_estimates``.
    """

    def __init__(self, *, name: str = "layer_norm") -> None:
        self._name = name
        self._weights: list[Variable] = []

    @property
    def params(self) -> list[Variable]:
        """The gain and the bias, as shared variables, once the layer has been called."""
        return list(self._weights)

    def __call__(self, x: Variable | np.ndarray) -> Variable:
        x = pt.as_tensor(x)
        (size,) = _lengths(self._name, x, 1)
        if not self._weights:
            self._weights = [
                declare(f"{self._name}.gain", Fixed(np.ones(size)), "bias"),
                declare(f"{self._name}.bias", Fixed(np.zeros(size)), "bias"),
            ]
        centred = x - x.sum(axis=-1, keepdims=True) / size
        variance = (centred**2).sum(axis=-1, keepdims=True) / size
        return centred / pt.sqrt(variance + _VARIANCE_FLOOR) * self._weights[0] + self._weights[1]


class Sequential:
    """Functions applied one after another.

    Parameters
    ----------
    *layers : callable or str
        Layers, any other functions of a tensor, or names of activations. One list will do too.

    Examples
    --------
    >>> encoder = pv.nets.Sequential(
    ...     pv.nets.Conv2D(32, 3, stride=2), "relu", lambda h: h.reshape((h.shape[0], -1)),
    ...     pv.nets.Dense(4),
    ... )
    """

    def __init__(self, *layers: Any) -> None:
        given = layers[0] if len(layers) == 1 and isinstance(layers[0], list | tuple) else layers
        self._layers = [_activation(layer) for layer in given]

    @property
    def params(self) -> list[Variable]:
        """The weights and biases of its layers, once it has been called."""
        return [weight for layer in self._layers for weight in getattr(layer, "params", ())]

    def __call__(self, x: Variable | np.ndarray) -> Variable:
        for layer in self._layers:
            x = layer(x)
        return x


@final
class MLP(Sequential):
    """Dense layers with an activation between them, and a linear output.

    Parameters
    ----------
    sizes : sequence of int
        The size of each layer. The last is the output; the input size comes from the first call.
    activation : str or callable
        As for `Dense`.
    init : {"auto", "glorot"}
        As for `Dense`.
    name : str
        The prefix of its weights in ``approx.point_estimates``, as in ``"mlp.0.weight"``.
    layer_norm : bool
        A `LayerNorm` before each activation.
    dropout : float
        The rate of a `Dropout` after each activation.

    Examples
    --------
    >>> logits = pv.nets.MLP([400, 784])(z)
    """

    def __init__(
        self,
        sizes: Sequence[int],
        activation: str | _Function = "relu",
        *,
        init: str = "auto",
        name: str = "mlp",
        layer_norm: bool = False,
        dropout: float = 0.0,
    ) -> None:
        if np.ndim(sizes) != 1 or not len(sizes):
            raise ValueError(f"sizes must be a list such as [400, 784], not {sizes!r}.")
        function = _activation(activation)
        dropped = Dropout(dropout)
        layers: list[_Function] = []
        for i, size in enumerate(sizes[:-1]):
            # Any activation tells the layer that its bias feeds no likelihood.
            layers.append(Dense(size, _ACTIVATIONS[None], init=init, name=f"{name}.{i}"))
            if layer_norm:
                layers.append(LayerNorm(name=f"{name}.{i}.norm"))
            layers += [function, dropped]
        super().__init__(*layers, Dense(sizes[-1], init=init, name=f"{name}.{len(sizes) - 1}"))
