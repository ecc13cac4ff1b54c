"""Every private name of PyTorch that revstep uses. No other module names one.

A release of PyTorch may drop any of them. That disables a feature, and never `import revstep`:

- Under `@binds(path)` the definition is replaced by PyTorch's own object. Its body is what happens
  without that: a fallback that gives the same answer, or a refusal that names the feature.
- Under `@needs(*paths, feature=...)` the body uses the names. Without one, a call is refused.

No fallback guesses. Where it cannot tell whether a transform or tracer is active, it refuses.
Write `torch_private.name` at the point of use, so that the tests can take each name away.
"""

import contextlib
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, TypeAlias

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.function import BackwardCFunction

from revstep.core.lookup import binds, find, has, needs, refuse, warn_slower

# The features, as the errors name them.
_LOOPS = "loop and scan"
_ANY_CALL = "its calls"
_TRANSFORMS = "the transforms of torch.func"
_VMAP = "torch.vmap"
_FORWARD_AD = "forward-mode differentiation"
_MODES = "calls under a tracer, or under a function or dispatch mode"
_HOOKS = "calls under saved-tensor hooks, such as those of torch.utils.checkpoint"
_OPERATORS = "torch.compile and other tracers"
_MODULES = "steps that use a torch.nn.Module"

# PyTorch's type stubs leave out much of this.
_torch: Any = torch


# Tensors


@binds("torch.Tensor._version.__get__")
def version_counter(tensor: Tensor) -> int:
    """The count of in-place writes to a tensor and its views. Inference tensors have none."""
    refuse(_ANY_CALL)


@binds("torch.Tensor._is_zerotensor")
def is_zero_tensor(tensor: Tensor) -> bool:
    """Whether `tensor` is one of autograd's zeros, which have a shape and no memory."""
    if type(tensor) is not Tensor or tensor.is_meta or not _has_storage(tensor):
        return False
    return tensor.numel() > 0 and tensor.data_ptr() == 0


@binds("torch._is_all_true")
def is_all_true(tensor: Tensor) -> Tensor:
    """The `all` with which `torch.distributions` validates its arguments."""
    return tensor.all()


@binds("torch._C._is_alias_of")
def is_alias(tensor: Tensor, other: Tensor) -> bool:
    """Whether two tensors share a storage."""
    if not (_has_storage(tensor) and _has_storage(other)):
        return False
    return tensor.untyped_storage() is other.untyped_storage()


def _has_storage(tensor: Tensor) -> bool:
    try:
        tensor.untyped_storage()
    except RuntimeError:
        return False
    return True


@binds("torch._assert_async")
def assert_async(condition: Tensor, message: str) -> None:
    """Fail unless a tensor of one element is true. On a GPU the host does not wait for it."""
    warn_slower("the host waits for the GPU at each check of a saved parameter")
    if not condition:
        raise RuntimeError(message)


@binds(
    "torch.accelerator.empty_host_cache"
    if hasattr(torch.accelerator, "empty_host_cache")
    else "torch._C._host_emptyCache"
)
def empty_host_cache() -> None:
    """Unpin all the host memory that PyTorch has cached. Newer releases have a public name."""
    warn_slower("pinned memory stays in PyTorch's cache")


# The class that defines the methods of `Tensor` which are written in C++.
TensorBase: type = Tensor.__mro__[1]

# The `__torch_function__` of a subclass that opts out of the protocol, as `Parameter` does.
disabled_torch_function: object = vars(torch.nn.Parameter).get("__torch_function__")


# The profiler


@binds("torch._C._autograd._profiler_enabled")
def is_profiling() -> bool:
    """Whether a profiler is recording this thread."""
    return False


@binds("torch._C._profiler._RecordFunctionFast")
def profiler_range(name: str) -> AbstractContextManager[object]:
    """A named range of a profile. Unlike `record_function`, it is no operator that modes see."""
    return contextlib.nullcontext()


# Autograd

# A node of an autograd graph. The classes of such nodes have no base in common.
Node: TypeAlias = Any

# A pack hook and its unpack hook.
SavedTensorHooks: TypeAlias = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]


@binds("torch._C._autograd._get_sequence_nr")
def next_sequence_nr() -> int:
    """The number that this thread will give its next autograd node. Each counts for itself."""
    refuse(_LOOPS)


@needs("torch._C._FunctionBase._sequence_nr", feature=_LOOPS)
def sequence_nr(node: Node) -> int:
    """The number that an autograd node was given when it was made."""
    number: int = node._sequence_nr()
    return number


_NODES_NAME_FUNCTIONS = has("torch.autograd.function.InplaceFunction._backward_cls._forward_cls")


def function_of(node: Node) -> type | None:
    """The `autograd.Function` that made `node`, or None for an operator of PyTorch's own.

    Where a node does not name its Function, its own class stands for it, as a stranger's would.
    """
    if not isinstance(node, BackwardCFunction):
        return None
    function: type = type(node)
    return function._forward_cls if _NODES_NAME_FUNCTIONS else function  # type: ignore[attr-defined]


_FUNCTION_BASE = find("torch.autograd.function._SingleLevelFunction")

# A Function that leaves transforms to its caller. It needs `single_level_autograd_function`.
SingleLevelFunction: Any = _FUNCTION_BASE or torch.autograd.Function

# Whether `Function.apply` is written in Python, and calls the base class's.
APPLY_CALLS_BASE = isinstance(vars(torch.autograd.Function).get("apply"), classmethod)


@contextlib.contextmanager
def wrapping_function_apply(wrapper: Callable[..., Any]) -> Iterator[None]:
    """A context in which every thread applies a Function by `wrapper(apply, cls, *args)`.

    If `APPLY_CALLS_BASE`, even a method that was bound before does. A step that applies a Function
    in any other way is not fused.
    """
    owner: Any = _FUNCTION_BASE if APPLY_CALLS_BASE else torch.autograd.Function
    own = None if owner is None else vars(owner).get("apply")
    if owner is None or isinstance(own, classmethod):
        yield
        return

    def _wrapped(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        apply = super(owner, cls).apply
        if not APPLY_CALLS_BASE:  # Python's `apply` does this much before it calls the base
            if in_transform():
                return apply(*args, **kwargs)
            if cls.setup_context is not torch.autograd.Function.setup_context:
                bound = inspect.signature(cls.forward).bind(*args, **kwargs)
                bound.apply_defaults()
                args, kwargs = bound.args, bound.kwargs
        return wrapper(apply, cls, *args, **kwargs)

    owner.apply = classmethod(_wrapped)
    try:
        yield
    finally:
        if own is None:
            del owner.apply
        else:
            owner.apply = own


@needs("torch.Tensor._backward_hooks", feature="steps that capture a tensor with a gradient")
def has_backward_hooks(tensor: Tensor) -> bool:
    """Whether a hook from `register_hook` is on `tensor`."""
    return bool(tensor._backward_hooks)


@binds("torch._C._autograd._get_current_graph_task_keep_graph")
def backward_retains_graph() -> bool:
    """Whether the backward pass that is running has `retain_graph` set."""
    warn_slower("a tape is freed with its graph, and not by the backward pass")
    return True


@needs("torch._C._current_graph_task_id", feature="steps whose graphs outlive them")
def in_backward() -> bool:
    """Whether this thread is running a backward pass."""
    return bool(_torch._C._current_graph_task_id() != -1)


@needs("torch._C._functions.DelayedError", feature=_LOOPS)
def delayed_error(message: str, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Aliases that require a gradient if one of `tensors` does, and raise if it ever arrives."""
    aliases = _torch._C._functions.DelayedError(message, len(tensors))(*tensors)
    return (aliases,) if isinstance(aliases, Tensor) else tuple(aliases)


@binds("torch._C._autograd._top_saved_tensors_default_hooks")
def top_saved_tensor_hooks(even_if_tracing: bool, /) -> SavedTensorHooks | None:
    """The innermost open `saved_tensors_hooks`. AOTAutograd hides them while it traces."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("hooks are open"):
            return None
    except RuntimeError:
        refuse(_HOOKS)


def has_saved_tensor_hooks() -> bool:
    """Whether a tensor that autograd saved here would go through a hook."""
    return top_saved_tensor_hooks(False) is not None


@needs(
    "torch._C._autograd._pop_saved_tensors_default_hooks",
    "torch._C._autograd._push_saved_tensors_default_hooks",
    feature=_HOOKS,
)
@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """Take all saved-tensor hooks off their stack for a while, without leaving their contexts."""
    autograd = _torch._C._autograd
    with contextlib.ExitStack() as stack:
        while (hooks := top_saved_tensor_hooks(False)) is not None:
            autograd._pop_saved_tensors_default_hooks()
            stack.callback(autograd._push_saved_tensors_default_hooks, *hooks)
        yield


# Forward-mode differentiation

if has("torch.autograd.forward_ad._current_level"):

    def in_dual_level() -> bool:
        """Whether `forward_ad.dual_level` or `torch.func.jvp` is open. Dynamo can trace this."""
        return forward_ad._current_level >= 0

else:
    _PROBE = torch.zeros((), device="cpu")

    def in_dual_level() -> bool:
        """The same, from `unpack_dual`, which returns its very argument if no level is open."""
        return forward_ad.unpack_dual(_PROBE).primal is not _PROBE


@binds("torch._C._is_fwd_grad_enabled")
def is_forward_ad_enabled() -> bool:
    """Whether operators propagate tangents. Inside an `autograd.Function` they do not."""
    if in_dual_level():
        refuse(_FORWARD_AD)
    return True  # there are no tangents, so either answer gives the same results


@binds("torch.autograd.forward_ad._set_fwd_grad_enabled")
def set_forward_ad_enabled(enabled: bool, /) -> AbstractContextManager[None]:
    """A context in which operators propagate tangents, or do not."""
    refuse(f"{_FORWARD_AD}, or {_OPERATORS}")


@needs("torch._functorch.eager_transforms.JVP_NESTING", feature=_FORWARD_AD)
@contextlib.contextmanager
def reusing_dual_level() -> Iterator[None]:
    """Make `torch.func.jvp` use the dual level that is open. PyTorch has no second one."""
    _torch._functorch.eager_transforms.JVP_NESTING += 1
    try:
        yield
    finally:
        _torch._functorch.eager_transforms.JVP_NESTING -= 1


# The transforms of torch.func


class Transform(NamedTuple):
    """An open transform of `torch.func`. Only a vmap has a `randomness`."""

    kind: Literal["Vmap", "Grad", "Jvp", "Functionalize"]
    randomness: str | None


@binds("torch._C._are_functorch_transforms_active")
def in_transform() -> bool:
    """Whether a transform of `torch.func` is open. Dynamo can trace this."""
    return transform_level() is not None


@binds("torch._C._functorch.maybe_current_level")
def transform_level() -> int | None:
    """The level of the innermost open transform, counted from 1."""
    return len(transform_stack()) or None


@needs(
    "torch._functorch.pyfunctorch.retrieve_all_functorch_interpreters",
    "torch._C._functorch.TransformType.Vmap",
    "torch._C._functorch.TransformType.Grad",
    "torch._C._functorch.TransformType.Jvp",
    "torch._C._functorch.TransformType.Functionalize",
    feature=_TRANSFORMS,
)
def transform_stack() -> list[Transform]:
    """The open transforms, outermost first."""
    stack = []
    for interpreter in _torch._functorch.pyfunctorch.retrieve_all_functorch_interpreters():
        kind = interpreter.key().name
        stack.append(Transform(kind, interpreter.randomness() if kind == "Vmap" else None))
    return stack


@binds("torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack")
def without_transforms() -> AbstractContextManager[object]:
    """A context in which no transform is open, so that calls make plain tensors."""
    refuse(_TRANSFORMS)


@binds("torch._C._functorch.is_functorch_wrapped_tensor")
def is_wrapped(tensor: Tensor) -> bool:
    """Whether `tensor` is a transform's wrapper around another tensor."""
    return torch.func.debug_unwrap(tensor, recurse=False) is not tensor


@binds("torch._C._functorch.get_unwrapped")
def unwrap(wrapper: Tensor) -> Tensor:
    """The tensor directly inside a transform's wrapper."""
    return torch.func.debug_unwrap(wrapper, recurse=False)


@binds("torch._C._functorch.maybe_get_level")
def wrapper_level(tensor: Tensor) -> int:
    """The level of the open transform that wrapped `tensor`, or a negative number."""
    if is_wrapped(tensor):
        refuse(_TRANSFORMS)
    return -1


@binds("torch._C._functorch.is_batchedtensor")
def is_vmap_wrapper(tensor: Tensor) -> bool:
    """Whether the outermost wrapper of `tensor` is a vmap's, which hides one axis."""
    return is_wrapped(tensor) and unwrap(tensor).ndim > tensor.ndim


@binds("torch._C._functorch.maybe_get_bdim")
def batch_dim(wrapper: Tensor) -> int:
    """The axis that a vmap's wrapper hides, among those of the tensor inside."""
    refuse(_VMAP)


@binds("torch._C._functorch.is_legacy_batchedtensor")
def is_legacy_batched(tensor: Tensor) -> bool:
    """Whether `tensor` is batched by the older vmap, which `is_grads_batched=True` uses."""
    plain = type(tensor) is Tensor and tensor.layout == torch.strided and not is_wrapped(tensor)
    return plain and not _has_storage(tensor)


@binds("torch._functorch.utils.enable_single_level_autograd_function")
def single_level_autograd_function() -> AbstractContextManager[None]:
    """A context in which a Function may be applied at the innermost transform's level alone."""
    if in_transform():
        refuse(f"{_TRANSFORMS} together with {_OPERATORS}")
    return contextlib.nullcontext()


# Function modes and dispatch modes


@binds("torch._C.DisableTorchFunction")
def disable_torch_function() -> AbstractContextManager[None]:
    """A context in which neither function modes nor subclasses see PyTorch's calls."""
    refuse(_ANY_CALL)


@binds("torch._C._len_torch_function_stack")
def function_mode_count() -> int:
    """The number of open function modes."""
    return len(function_modes())


@binds("torch.overrides._get_current_function_mode_stack")
def function_modes() -> list[Any]:
    """The open function modes, outermost first."""
    refuse(_MODES)


@binds("torch.overrides._pop_mode")
def pop_function_mode() -> Any:
    """Take the innermost function mode off its stack, without leaving its context."""
    refuse(_MODES)


@binds("torch.overrides._push_mode")
def push_function_mode(mode: Any, /) -> None:
    """Put a function mode on its stack, without entering its context."""
    refuse(_MODES)


@binds("torch._C._len_torch_dispatch_stack")
def dispatch_mode_count() -> int:
    """The number of open dispatch modes, with the tracers' own."""
    return len(dispatch_modes())


@binds("torch.utils._python_dispatch._get_current_dispatch_mode_stack")
def dispatch_modes() -> list[Any]:
    """The open dispatch modes, outermost first."""
    refuse(_MODES)


@binds("torch.utils._python_dispatch._pop_mode")
def pop_dispatch_mode() -> Any:
    """Take the innermost dispatch mode off its stack, without leaving its context."""
    refuse(_MODES)


@binds("torch.utils._python_dispatch._push_mode")
def push_dispatch_mode(mode: Any, /) -> None:
    """Put a dispatch mode on its stack, without entering its context."""
    refuse(_MODES)


@binds("torch.utils._python_dispatch.TorchDispatchMode")
class TorchDispatchMode:
    """The base class of dispatch modes."""

    def __init__(self) -> None:
        refuse(_MODES)

    def __enter__(self) -> Self:
        refuse(_MODES)

    def __exit__(self, *exception: object) -> None:
        refuse(_MODES)


class OwnDispatchMode(TorchDispatchMode):
    """The base class of our dispatch modes, which Dynamo does not trace into.

    PyTorch would import Dynamo to tell it so. Here it is told only once it has been imported. If
    PyTorch no longer asks `_should_skip_dynamo`, that costs only the import.
    """

    __torch_dispatch__: Any
    _is_hidden_from_dynamo = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __enter__(self) -> Self:
        cls = type(self)
        if dynamo_is_imported() and not cls._is_hidden_from_dynamo:
            cls._is_hidden_from_dynamo = True
            cls.__torch_dispatch__ = _torch.compiler.disable(cls.__torch_dispatch__)
        return super().__enter__()


_SELECTIVE_MODES = (
    find("torch.utils.checkpoint._CachingTorchDispatchMode"),
    find("torch.utils.checkpoint._CachedTorchDispatchMode"),
)


def is_selective_checkpoint_mode(mode: object) -> bool:
    """Whether a dispatch mode belongs to either pass of a selective checkpoint."""
    if None in _SELECTIVE_MODES:
        return type(mode).__module__ == torch.utils.checkpoint.__name__
    return isinstance(mode, _SELECTIVE_MODES)


# Tracers


@needs(
    "torch._C._get_dispatch_mode",
    "torch._C._TorchDispatchModeKey.PROXY",
    "torch._C._TorchDispatchModeKey.FAKE",
    "torch._C._TorchDispatchModeKey.FUNCTIONAL",
    feature=_MODES,
)
def tracer_mode(kind: Literal["PROXY", "FAKE", "FUNCTIONAL"]) -> Any:
    """The open dispatch mode that records, fakes or functionalizes operators, or None."""
    return _torch._C._get_dispatch_mode(getattr(_torch._C._TorchDispatchModeKey, kind))


_is_key_included = find("torch._C._dispatch_tls_is_dispatch_key_included")
_PRE_DISPATCH = find("torch._C.DispatchKey.PreDispatch")


def in_pre_dispatch_trace() -> bool:
    """Whether a tracer records operators before autograd sees them, as `torch.export` does."""
    if _is_key_included is not None and _PRE_DISPATCH is not None:
        included: bool = _is_key_included(_PRE_DISPATCH)
        return included
    if function_mode_count():  # such a tracer always opens one
        refuse(_MODES)
    return False


@binds("torch._C._is_tracing")
def in_jit_trace() -> bool:
    """Whether `torch.jit.trace` is recording. A release without that tracer never is."""
    return hasattr(torch, "jit") and hasattr(torch.jit, "is_tracing") and torch.jit.is_tracing()


@needs(
    "torch._subclasses.fake_tensor.FakeTensor",
    "torch._subclasses.functional_tensor.FunctionalTensor",
    feature=_OPERATORS,
)
def is_tracer_tensor(tensor: Tensor) -> bool:
    """Whether `tensor` is a fake or functional tensor, which tracers use for plain ones."""
    fake = _torch._subclasses.fake_tensor.FakeTensor
    functional = _torch._subclasses.functional_tensor.FunctionalTensor
    return isinstance(tensor, fake | functional)


@needs("torch._subclasses.fake_tensor.FakeTensorMode", feature="loops over a DTensor")
def new_fake_mode() -> AbstractContextManager[object]:
    """A context in which new tensors are fake. Those can then be used together with real ones.

    Asking for the address of one raises, so no native code is given it.
    """
    mode = _torch._subclasses.fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)
    mode._allow_unsafe_data_ptr_access = False
    context: AbstractContextManager[object] = mode
    return context


@binds("torch._subclasses.fake_tensor.unset_fake_temporarily")
def without_fake_mode() -> AbstractContextManager[object]:
    """A context in which operators make real tensors again."""
    refuse(_OPERATORS)


# Dynamo. It takes a second to import, so nothing here does that.


def dynamo_is_imported() -> bool:
    """Whether anything in the process can have been given to `torch.compile`."""
    return "torch._dynamo" in sys.modules


@binds("torch._C._dynamo.eval_frame.get_eval_frame_callback")
def dynamo_frame_callback() -> object:
    """Something true whenever Dynamo is watching for new frames to compile."""
    return dynamo_is_imported()


def graph_break(message: str) -> None:
    """End the graph that Dynamo is tracing. `fullgraph=True` reports the message.

    Call `torch.compiler.disable` next, which also ends it, with a message of PyTorch's.
    """
    if hasattr(torch._dynamo, "graph_break"):
        torch._dynamo.graph_break(msg=message)


# The dispatcher

_AUTOGRAD_KEYS = (
    "AutogradFunctionality",
    "AutogradOther",
    "AutogradNestedTensor",
    "ADInplaceOrView",
)


@needs("torch._C._AutoDispatchBelowAutograd", "torch._C._after_autograd_keyset", feature=_OPERATORS)
def redispatch_below_autograd(operator: Any, keys: Any, *args: Any) -> Any:
    """Go on with a call of `operator` from its autograd kernel, which was given `keys`."""
    with _torch._C._AutoDispatchBelowAutograd():
        return operator.redispatch(keys & _torch._C._after_autograd_keyset, *args)


@needs(
    "torch._C._dispatch_tls_local_include_set",
    "torch._C._dispatch_tls_local_exclude_set",
    "torch._C._ForceDispatchKeyGuard",
    *(f"torch._C.DispatchKey.{key}" for key in _AUTOGRAD_KEYS),
    feature=_OPERATORS,
)
@contextlib.contextmanager
def with_autograd_keys() -> Iterator[None]:
    """Turn autograd on again inside an operator's kernel, which the dispatcher runs below it."""
    native = _torch._C
    excluded = native._dispatch_tls_local_exclude_set()
    for key in _AUTOGRAD_KEYS:
        excluded = excluded.remove(getattr(native.DispatchKey, key))
    with native._ForceDispatchKeyGuard(native._dispatch_tls_local_include_set(), excluded):
        yield


@binds("torch.library.Library._destroy")
def destroy_library(library: torch.library.Library) -> None:
    """Remove the operators that `library` defined, so that their names can be used again."""
    refuse("a second custom_op of the same name")


@binds("torch._decomp.decomposition_table.get")
def decomposition(operator: Any, /) -> Callable[..., Any] | None:
    """The function that computes an operator from simpler ones, if PyTorch has one."""
    refuse("the fusing of calls through their decompositions")


@binds("torch._C.parse_schema")
def parse_schema(text: str, /) -> Any:
    """An operator's name, parameters and results, as a script's graph writes them."""
    refuse("the fusing of TorchScript functions")


# Serialization

_LEGACY_LOAD = find("torch.serialization._legacy_load.__code__")


def in_legacy_load() -> bool:
    """Whether `torch.load` is reading a file of its older format, which is not a zip archive.

    It fills in that file's tensors only after all else is unpickled.
    """
    callers = [frame.f_code for frame, _ in traceback.walk_stack(None)]
    if _LEGACY_LOAD is None and torch.load.__code__ in callers:
        refuse("torch.load of a CSR")
    return _LEGACY_LOAD in callers


# Modules

# The attributes in which a module keeps its parameters, buffers and submodules, by name.
MODULE_TABLES = ("_parameters", "_buffers", "_modules")

# The attributes in which it keeps the hooks that run when it is called.
MODULE_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks")


@needs(*(f"torch.nn.Module().{name}" for name in MODULE_TABLES), feature=_MODULES)
def module_tables(module: object) -> list[Any]:
    """A module's `MODULE_TABLES`. They are dictionaries, except in a scripted module."""
    own = vars(module)  # a traced module has none, and gives those of the one that it wraps
    return [own[name] if name in own else getattr(module, name) for name in MODULE_TABLES]


@needs(
    *(f"torch.nn.Module().{name}" for name in (*MODULE_TABLES, *MODULE_HOOK_TABLES)),
    *(f"torch.nn.modules.module._global{name}" for name in MODULE_HOOK_TABLES),
    feature=_MODULES,
)
def global_module_hooks() -> list[Callable[..., object]]:
    """The hooks that run when any module is called.

    Whoever follows a module's code needs these, so a missing table of either kind refuses here.
    """
    tables = [vars(torch.nn.modules.module)[f"_global{name}"] for name in MODULE_HOOK_TABLES]
    return [hook for table in tables for hook in table.values()]


class DeviceAwareModule(torch.nn.Module):
    """A module that is told where `to`, `cuda` and the like move it.

    If PyTorch does not call `_apply`, it stays where it is, and refuses tensors from elsewhere.
    """

    def _convert(self, convert: Callable[[Tensor], Tensor]) -> None:
        """Called with the function that is about to convert each parameter and buffer."""
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._convert(fn)
        super()._apply(fn, recurse)
        return self


# Pytrees: tuples, lists, dictionaries and registered classes, nested in any way

if TYPE_CHECKING:
    from torch.utils._pytree import TreeSpec as TreeSpec
else:
    TreeSpec = find("torch.utils._pytree.TreeSpec") or object

# The keys, indices and attributes that lead from a pytree's root to one leaf.
KeyPath: TypeAlias = tuple[Any, ...]


@binds("torch.utils._pytree.tree_flatten_with_path")
def tree_flatten_with_path(tree: object) -> tuple[list[tuple[KeyPath, Any]], TreeSpec]:
    """A pytree's leaves, each after its path, and the structure that can rebuild it."""
    refuse(_LOOPS)


@binds("torch.utils._pytree.tree_leaves")
def tree_leaves(tree: object) -> list[Any]:
    """A pytree's leaves, in order."""
    return [leaf for _, leaf in tree_flatten_with_path(tree)[0]]


@binds("torch.utils._pytree.keystr")
def keystr(path: KeyPath) -> str:
    """A path as Python would index it: `[0]['u']`."""
    return "".join(map(str, path))
