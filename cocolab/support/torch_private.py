"""Every private name of torch that cocolab uses. Read this file when torch's version changes."""

import contextlib
import itertools
import linecache
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._subclasses import FakeTensorMode
from torch.nn.modules import transformer
from torch.nn.utils import prune
from torch.utils import _pytree

pytree = _pytree

# The base classes of torch's layers and losses.
BatchNorm = nn.modules.batchnorm._BatchNorm
ConvNd = nn.modules.conv._ConvNd
DropoutNd = nn.modules.dropout._DropoutNd
Loss = nn.modules.loss._Loss
NormBase = nn.modules.batchnorm._NormBase

EXTENSION_FILE = torch._C.__file__  # the library, which is linked to torch's own OpenMP
COMPILED_MODULE = "_orig_mod"  # the attribute in which `torch.compile` keeps what it was given

OpOverload = torch._ops.OpOverload
OPERATORS = (OpOverload, torch._ops.OpOverloadPacket)
HigherOrderOperator = torch._ops.HigherOrderOperator
adaptive_avg_pool2d = torch.ops.aten._adaptive_avg_pool2d
fused_encoder_layer = torch._transformer_encoder_layer_fwd
pack_padded_sequence = torch._pack_padded_sequence
pair = nn.modules.utils._pair
sym_sqrt = torch._sym_sqrt  # type: ignore[attr-defined]


def schema_of(operator: Any) -> Any:
    """Return an operator's arguments and results, or None for a plain function."""
    return getattr(operator, "_schema", None)


def version_of(tensor: Tensor) -> int:
    """Count the writes to a tensor."""
    return tensor._version


def mark_copy_on_write(tensor: Tensor) -> None:
    """Mark a tensor's memory until it is next asked for to be written. That then copies nothing,
    as the clone is gone."""
    torch._lazy_clone(tensor.detach())


def is_copy_on_write(tensor: Tensor) -> bool:
    return torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]


def is_shared(storage: torch.UntypedStorage) -> bool:
    """Whether more than one tensor holds this memory. The storage object is a holder too."""
    return torch._C._storage_Use_Count(storage._cdata) > 2


def cpu_has_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def has_onednn_linear() -> bool:
    onednn = torch.backends.mkldnn
    is_on = onednn.is_available() and bool(onednn.enabled)
    return is_on and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Give `x @ weight.T` for float32 matrices, without the copies that `to_mkldnn` makes."""
    if not weight.T.is_contiguous():  # one with gaps would take a kernel 1,000 times as slow
        weight = weight.contiguous() if weight.stride(1) == 1 else weight.T.contiguous().T
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, None, "none", [], "")


# Modules and their hooks


def own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor | None]]:
    """List a module's own parameters and buffers, a tied one under each of its names."""
    return itertools.chain(module._parameters.items(), module._buffers.items())


def forward_pre_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return list(module._forward_pre_hooks.values())


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_global_forward_hooks() -> bool:
    every = nn.modules.module
    return bool(every._global_forward_hooks or every._global_forward_pre_hooks)


def masked_name(hook: prune.BasePruningMethod) -> str:
    """Name the parameter that a hook of `torch.nn.utils.prune` masks."""
    return hook._tensor_name


def parametrised_names(module: nn.Module) -> list[str]:
    return list(module.get_submodule("parametrizations")._modules)


def remove_load_hooks(module: nn.Module, owner: object) -> None:
    """Remove the hooks that a forward hook has added to `load_state_dict`."""
    loaders = module._load_state_dict_pre_hooks
    for key, loader in list(loaders.items()):
        if getattr(getattr(loader, "hook", loader), "fn", None) is owner:
            del loaders[key]


# torch.compile


def is_inside_torch_compile() -> bool:
    return torch._guards.TracingContext.try_get() is not None


def is_module_state(tensor: Tensor) -> bool:
    """Whether Dynamo found the tensor in a module, or it is a parameter."""
    return isinstance(tensor, nn.Parameter) or hasattr(tensor, "_dynamo_static_input_type")


def is_wrapped_number(placeholder: fx.Node) -> bool:
    """Whether Dynamo passes a Python number in a tensor, as it does a float that may vary."""
    return placeholder.meta["grapharg"].pass_arg_as_tensor


def is_transforming() -> bool:
    """Whether operators now do more than they say: cast, carry tangents, or map over a batch."""
    has_tangents = torch.autograd.forward_ad._current_level >= 0
    is_functorch = torch._C._are_functorch_transforms_active()
    return has_tangents or is_functorch or torch.is_autocast_enabled("cpu")


def break_graph(reason: str) -> None:
    """End the graph that Dynamo is tracing. With `fullgraph=True`, fail for this reason."""
    torch._dynamo.graph_break(msg=reason)


def constant_while_tracing(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `torch.compiler.assume_constant_result`, which would take a second to import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


# torch.export


def sizes_may_be_one() -> contextlib.AbstractContextManager[None]:
    """Stop export from assuming that a free size is never 1, which would miss `if batch == 1`."""
    from torch.fx.experimental import _config

    return _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


@contextlib.contextmanager
def masks_unread() -> Iterator[None]:
    """Stop torch from reading a mask's values to see if it is causal, which is a mere hint."""
    detect = transformer._detect_is_causal_mask
    setattr(transformer, detect.__name__, lambda mask, is_causal=None, size=None: bool(is_causal))
    try:
        yield
    finally:
        setattr(transformer, detect.__name__, detect)


def updating_signature(program: Any) -> contextlib.AbstractContextManager[None]:
    """Have an exported program's signature follow the nodes that are replaced meanwhile."""
    return program.graph_module._set_replace_hook(program.graph_signature.get_replace_hook())


def guard_code(program: Any) -> list[str]:
    """List, as Python, an exported program's conditions on sizes that are not among its nodes."""
    return list(program._guards_code or ())


@contextlib.contextmanager
def clearing_export_caches() -> Iterator[None]:
    """Free what torch.export would keep for good, about 0.3 MB for each small network."""
    sources = getattr(getattr(fx.graph_module, "_loader", None), "eval_cache", {})
    earlier = set(sources)
    try:
        yield
    finally:
        FakeTensorMode.cache_clear()
        for name in sources.keys() - earlier:  # the Python that fx wrote for each graph
            del sources[name]
            linecache.cache.pop(name, None)


def free_symbolic_sizes(program: Any) -> None:
    """Free the symbolic sizes of an exported program that will not be used again.

    They form a cycle through C++, which Python's garbage collector cannot see.
    """
    for node in program.graph.find_nodes(op="placeholder"):
        mode = getattr(node.meta.get("val"), "fake_mode", None)
        if mode is not None and mode.shape_env is not None:
            vars(mode.shape_env).clear()
