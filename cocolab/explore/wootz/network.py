"""The user's network as nodes and a dict of tensors, which can be cut up, narrowed and trained."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor, nn
from torch.nn import functional

from cocolab.explore.wootz.modules import Module, find_modules, is_depthwise, without_no_ops
from cocolab.explore.wootz.space import Configuration, Piece, pieces_of
from cocolab.graph import Node
from cocolab.graph.operators import WEIGHTED, run_node
from cocolab.graph.pytorch.modules import plain_copy
from cocolab.graph.pytorch.tracing import capture
from cocolab.pruning import Recipe, prune

State = dict[str, Tensor]


@dataclass(frozen=True)
class Network:
    """A network as nodes and tensors, which a worker can run without the user's classes."""

    nodes: list[Node]
    dense: State
    trainable: frozenset[str]
    source: str
    result: str
    modules: list[Module]

    @classmethod
    def of(cls, model: nn.Module, batch: Tensor) -> "Network":
        """Trace a module, for batches of this one's size."""
        graph = without_no_ops(capture(model, batch))
        parameters = dict(model.named_parameters(remove_duplicate=False))
        free = {name for name, tensor in parameters.items() if tensor.requires_grad}
        modules = find_modules(graph, model.state_dict().keys())
        ends = graph.inputs[0].name, graph.output_names[0]
        return cls(graph.nodes, graph.constants, frozenset(free or parameters), *ends, modules)

    def run(
        self,
        state: State,
        x: Tensor,
        modules: Sequence[int] = (),
        *,
        training: bool = False,
        momentum: float = 0.0,
    ) -> dict[str, Tensor]:
        """Run these consecutive modules, or else the whole network, and give every value.

        In training, BatchNorm uses the batch's statistics, and moves its own by `momentum`.
        """
        nodes, values = self.nodes, {self.source: x}
        if modules:
            first, last = self.modules[modules[0]], self.modules[modules[-1]]
            nodes, values = nodes[first.start : last.stop], {first.source: x}
        known = self.dense | state | values
        for node in nodes:
            inputs = [known[name] for name in node.inputs]
            if training and node.op == "batch_norm" and node.inputs[3] in state:
                x, scale, shift, mean, variance = inputs
                eps = node.attrs["eps"]
                result = functional.batch_norm(x, mean, variance, scale, shift, True, momentum, eps)
            elif is_depthwise(node, self.dense):  # it may have fewer channels than when traced
                attrs = {**node.attrs, "groups": len(inputs[1])}
                result = run_node(replace(node, attrs=attrs), inputs)
            else:
                result = run_node(node, inputs)
            known[node.name] = values[node.name] = result
        return values

    @property
    def weights(self) -> set[str]:
        """The names of the weights of convolutions and linear layers."""
        return {node.inputs[1] for node in self.nodes if node.op in WEIGHTED} & self.dense.keys()

    def size(self, state: State) -> int:
        return sum(int(state[name].count_nonzero()) for name in self.weights & state.keys())


class Inheritance:
    """What each piece keeps of the dense network's weights, before any training."""

    def __init__(
        self, model: nn.Module, network: Network, pieces: Iterable[Piece], example: Tensor
    ) -> None:
        self._model, self._network, self._example = model, network, example
        self._by_recipe: dict[Recipe, State] = {}
        self.states = {piece: self._state(piece) for piece in dict.fromkeys(pieces)}

    def sizes(self, configurations: Iterable[Configuration]) -> list[float]:
        """The weights that each configuration keeps, as a share of the dense network's."""
        size, dense = self._network.size, self._network.dense
        whole = size(dense)
        removed = {
            piece: size({name: dense[name] for name in state}) - size(state)
            for piece, state in self.states.items()
        }
        return [(whole - sum(removed[p] for p in pieces_of(c))) / whole for c in configurations]

    def as_module(self, pieces: Iterable[Piece], state: State) -> nn.Module:
        """A copy of the user's module that computes the same, with zeros for what was removed."""
        state = dict(state)
        for piece in pieces:
            for name, axis, kept in reversed(self._narrowings(piece)):
                shape = list(state[name].shape)
                shape[axis] = self._network.dense[name].shape[axis]
                blank = state[name].new_full(shape, name.endswith("running_var"))
                state[name] = blank.index_copy(axis, kept, state[name])
        twin = plain_copy(self._model).cpu().eval()
        for name, tensor in twin.state_dict().items():  # in place, so that tied weights stay tied
            if name in state:
                tensor.copy_(state[name].detach())
        return twin

    def _state(self, piece: Piece) -> State:
        module, source = self._network.modules[piece.module], self._network.dense
        if isinstance(recipe := piece.choice, Recipe):
            if recipe not in self._by_recipe:
                pruned = prune(self._model, recipe, method="magnitude", example=self._example)
                self._by_recipe[recipe] = pruned.cpu().state_dict()
            source = self._by_recipe[recipe]
        state = {name: source[name] for name in module.tensors}
        for name, axis, kept in self._narrowings(piece):
            state[name] = state[name].index_select(axis, kept)
        return state

    def _narrowings(self, piece: Piece) -> list[tuple[str, int, Tensor]]:
        """A tensor, an axis, and what stays along it: the filters with the largest L1 norm."""
        module, found = self._network.modules[piece.module], []
        for inner in () if isinstance(piece.choice, Recipe) else module.inner:
            norms = self._network.dense[inner.weight].flatten(1).abs().sum(1)
            count = max(1, round(len(norms) * (1 - piece.choice)))  # type: ignore[operator]
            kept = norms.argsort(descending=True, stable=True)[:count].sort().values
            found += [(name, 0, kept) for name in inner.by_filter]
            found += [(name, 1, kept) for name in inner.by_channel]
        return found


def merged(states: Iterable[Mapping[str, Tensor]]) -> State:
    return {name: tensor for state in states for name, tensor in state.items()}
