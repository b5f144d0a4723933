"""RNN, GRU and LSTM: by torch's own layers where they can, and step by step where not."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from cocolab.graph.calls.references.indexing import reverse_sequence
from cocolab.graph.calls.references.registry import reference, unsupported

Activation = Callable[[Tensor], Tensor]
State = tuple[Tensor, ...]

# Each function, with the defaults of as many of alpha and beta as it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "relu": (torch.relu, ()),
    "tanh": (torch.tanh, ()),
    "sigmoid": (torch.sigmoid, ()),
    "softsign": (F.softsign, ()),
    "softplus": (F.softplus, ()),
    "elu": (F.elu, (1.0,)),
    "leakyrelu": (F.leaky_relu, (0.01,)),
    "thresholdedrelu": (lambda x, alpha: torch.where(x > alpha, x, 0), (1.0,)),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: alpha * torch.tanh(beta * x), (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: (alpha * x + beta).clamp(0, 1), (0.2, 0.5)),
}
WAYS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}  # backwards?
USUAL_ACTIVATIONS = {
    "RNN": ["tanh"],
    "GRU": ["sigmoid", "tanh"],
    "LSTM": ["sigmoid", "tanh", "tanh"],
}
# Where torch's gates are among ONNX's: r, z, n among z, r, n, and i, f, g, o among i, o, f, g.
TORCH_GATES = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [0, 2, 3, 1]}
_TORCH_LAYERS: dict[str, Any] = {"RNN": torch.rnn_tanh, "GRU": torch.gru, "LSTM": torch.lstm}


@dataclass(frozen=True)
class Cell:
    """One direction of a layer."""

    kind: str
    w: Tensor
    r: Tensor
    w_bias: Tensor
    r_bias: Tensor
    peepholes: Tensor | None
    activations: list[Activation]
    clip: float | None
    input_forget: int
    linear_before_reset: int

    def by_torch(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        gates = TORCH_GATES[self.kind]
        weights = [
            weight.unflatten(0, (len(gates), -1))[gates].flatten(0, 1)
            for weight in (self.w, self.r, self.w_bias, self.r_bias)
        ]
        first = [part[None] for part in state] if self.kind == "LSTM" else state[0][None]
        layer, training = _TORCH_LAYERS[self.kind], torch.is_grad_enabled()
        y, *last = layer(x, first, weights, True, 1, 0.0, training, False, False)
        return y, tuple(part[0] for part in last)

    def by_steps(self, x: Tensor, state: State, lengths: Tensor) -> tuple[Tensor, State]:
        step, ys = {"RNN": self._rnn, "GRU": self._gru, "LSTM": self._lstm}[self.kind], []
        for time, given in enumerate(F.linear(x, self.w, self.w_bias)):
            going, new = (time < lengths)[:, None], step(given, *state)
            state = tuple(torch.where(going, *pair) for pair in zip(new, state, strict=True))
            ys.append(torch.where(going, new[0], 0))
        y = torch.stack(ys) if ys else x.new_zeros(0, *state[0].shape)
        return y, tuple(torch.where(lengths[:, None] > 0, part, 0) for part in state)

    def _gate(self, which: int, x: Tensor) -> Tensor:
        return self.activations[which](x if self.clip is None else x.clamp(-self.clip, self.clip))

    def _rnn(self, given: Tensor, *state: Tensor) -> State:
        return (self._gate(0, given + F.linear(state[0], self.r, self.r_bias)),)

    def _gru(self, given: Tensor, *state: Tensor) -> State:
        (h,), (z, r, n) = state, given.chunk(3, 1)
        from_z, from_r, from_n = F.linear(h, self.r, self.r_bias).chunk(3, 1)
        z, r = self._gate(0, z + from_z), self._gate(0, r + from_r)
        if self.linear_before_reset:
            n = n + r * from_n
        else:
            n = n + F.linear(r * h, self.r.chunk(3)[2], self.r_bias.chunk(3)[2])
        return ((1 - z) * self._gate(1, n) + z * h,)

    def _lstm(self, given: Tensor, *state: Tensor) -> State:
        h, c = state
        i, o, f, g = (given + F.linear(h, self.r, self.r_bias)).chunk(4, 1)
        to_i, to_o, to_f = (0, 0, 0) if self.peepholes is None else self.peepholes.chunk(3)
        i = self._gate(0, i + to_i * c)
        f = 1 - i if self.input_forget else self._gate(0, f + to_f * c)
        c = f * c + i * self._gate(1, g)
        return self._gate(0, o + to_o * c) * self.activations[2](c), c


def _activations(
    kind: str, names: list[str], alphas: list[float] | None, betas: list[float] | None
) -> Iterator[Activation]:
    """The functions, each of which uses up as many of the alphas and betas as it takes."""
    supplies = iter(alphas or ()), iter(betas or ())
    for name in names:
        if name not in _ACTIVATIONS:
            raise unsupported(kind, f"activations={name!r}")
        function, defaults = _ACTIVATIONS[name]
        numbers = [next(*pair) for pair in zip(supplies, defaults, strict=False)]
        yield _with_numbers(function, numbers)


def _with_numbers(function: Callable[..., Tensor], numbers: list[float]) -> Activation:
    return lambda x: function(x, *numbers)


def _layer(kind: str) -> Callable[..., tuple[Tensor, ...]]:
    def computed(
        x: Tensor,
        w: Tensor,
        r: Tensor,
        direction: Literal["forward", "reverse", "bidirectional"],
        b: Tensor | None = None,
        sequence_lens: Tensor | None = None,
        initial_h: Tensor | None = None,
        initial_c: Tensor | None = None,
        p: Tensor | None = None,
        activations: list[str] | None = None,
        activation_alpha: list[float] | None = None,
        activation_beta: list[float] | None = None,
        clip: float | None = None,
        layout: int = 0,
        input_forget: int = 0,
        linear_before_reset: int = 0,
    ) -> tuple[Tensor, ...]:
        x, usual = x.transpose(0, layout), USUAL_ACTIVATIONS[kind]
        biases = w.new_zeros(len(w), 2 * w.shape[1]) if b is None else b
        lengths = torch.full(x.shape[1:2], len(x)) if sequence_lens is None else sequence_lens
        initial = [
            x.new_zeros(len(w), x.shape[1], r.shape[2])
            if part is None
            else part.transpose(0, layout)
            for part in ((initial_h, initial_c) if kind == "LSTM" else (initial_h,))
        ]
        names = [name.lower() for name in activations or usual * len(w)][: len(usual) * len(w)]
        functions = _activations(kind, names, activation_alpha, activation_beta)
        torch_has_it = (
            names == usual * len(w)
            and (p is None and clip is None and not input_forget)
            and (kind != "GRU" or linear_before_reset)
            and (x.numel() and bool((lengths == len(x)).all()))
        )

        ys, states = [], []
        for way, backwards in enumerate(WAYS[direction]):
            w_bias, r_bias = biases[way].chunk(2)
            own, peepholes = (
                list(itertools.islice(functions, len(usual))),
                None if p is None else p[way],
            )
            options = clip, input_forget, linear_before_reset
            cell = Cell(kind, w[way], r[way], w_bias, r_bias, peepholes, own, *options)
            given = reverse_sequence(x, lengths, 1, 0) if backwards else x
            first = tuple(part[way] for part in initial)
            y, state = (
                cell.by_torch(given, first)
                if torch_has_it
                else cell.by_steps(given, first, lengths)
            )
            ys.append(reverse_sequence(y, lengths, 1, 0) if backwards else y)
            states.append(state)
        y = torch.stack(ys, 1)
        last = (torch.stack(parts, layout) for parts in zip(*states, strict=True))
        return y.movedim(2, 0) if layout else y, *last

    return computed


for _kind in USUAL_ACTIVATIONS:
    reference(_kind, ignores=("hidden_size",))(_layer(_kind))
