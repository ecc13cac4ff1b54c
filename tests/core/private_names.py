"""For each definition in `torch_private`, a check of the behaviour that revstep relies on.

`test_torch_private.py` runs them on PyTorch as it is, and `test_missing_names.py` on the fallbacks.
"""

import collections
import contextlib
import functools
import io
import itertools
import sys
import threading
import types
import warnings
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.autograd import forward_ad
from torch.autograd.graph import saved_tensors_hooks
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

from revstep.core import torch_private as private

CHECKS = []
COVERED = set()


def checks(names):
    """Register a check of the definitions `names`, which are separated by spaces."""

    def register(check):
        CHECKS.append(check)
        COVERED.update(names.split())
        return check

    return register


def leaf(*shape):
    return torch.ones(shape, requires_grad=True)


def seen_inside(transform, probe, x=None):
    """The result of `probe(x)` inside `transform(function)(x)`."""
    seen = []

    def function(x):
        seen.append(probe(x))
        return x.sum()

    transform(function)(torch.ones(2, 3) if x is None else x)
    return seen[0]


def jvp(function):
    return lambda x: torch.func.jvp(function, (x,), (x,))[1]


def seen_in_backward(probe, **options):
    seen, x = [], leaf(2)
    y = 2 * x
    y.register_hook(lambda cotangent: seen.append(probe(cotangent)))
    cotangent = torch.ones((3, 2) if options.get("is_grads_batched") else 2)
    torch.autograd.grad(y, x, cotangent, **options)
    return seen[0]


class CallLog(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.calls.append(func)
        return func(*args, **(kwargs or {}))


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x


@checks("version_counter")
def writes_through_a_view_are_counted():
    x = torch.ones(3)
    before = private.version_counter(x)
    x[1:].add_(1)
    assert private.version_counter(x) == before + 1


@checks("is_profiling profiler_range")
def a_profile_has_named_ranges_or_none():
    assert not private.is_profiling()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        is_profiling = private.is_profiling()
        with private.profiler_range("named"):
            torch.ones(3)
    names = {event.name for event in profile.events()}
    is_fallback = isinstance(private.profiler_range("named"), contextlib.nullcontext)
    assert "named" in names or is_fallback
    assert is_profiling or isinstance(private.is_profiling, types.FunctionType)


@checks("is_zero_tensor")
def zeros_without_memory_are_told_apart():
    assert private.is_zero_tensor(torch._efficientzerotensor(3))
    others = (torch.zeros(3), torch.zeros(0), torch.zeros(3, device="meta"))
    assert not any(map(private.is_zero_tensor, others))
    assert not seen_inside(torch.vmap, private.is_zero_tensor)


@checks("is_alias")
def views_are_aliases_and_copies_are_not():
    x = torch.ones(4)
    assert private.is_alias(x[:1], x[2:])
    assert private.is_alias(x, x.detach())
    assert not private.is_alias(x, x.clone())


@checks("is_all_true")
def all_true_is_all():
    assert private.is_all_true(torch.tensor([True, True]))
    assert not private.is_all_true(torch.tensor([True, False]))


@checks("assert_async")
def an_assertion_fails_with_its_message():
    private.assert_async(torch.tensor(True), "unused")
    with pytest.raises(RuntimeError, match="it changed"):
        private.assert_async(torch.tensor(False), "it changed")


@checks("empty_host_cache")
def pinned_memory_is_released():
    if torch.cuda.is_available():
        torch.empty(1024, pin_memory=True)
        private.empty_host_cache()
    assert callable(private.empty_host_cache)


@checks("TensorBase disabled_torch_function")
def native_methods_are_found():
    with CallLog() as log:
        leaf(1).exp()
    assert vars(private.TensorBase)["exp"] in log.calls
    assert private.disabled_torch_function is torch._C._disabled_torch_function_impl


@checks("next_sequence_nr sequence_nr")
def each_thread_numbers_its_own_nodes():
    x = leaf(1)
    first = private.next_sequence_nr()
    thread = threading.Thread(target=x.sin)
    thread.start()
    thread.join()
    results = [x.exp(), Doubling.apply(x)]
    assert [private.sequence_nr(y.grad_fn) for y in results] == [first, first + 1]
    assert private.next_sequence_nr() == first + 2


@checks("function_of")
def only_a_functions_node_has_a_function():
    assert private.function_of(leaf(1).exp().grad_fn) is None
    assert private.function_of(Doubling.apply(leaf(1)).grad_fn).__name__.startswith("Doubling")


@checks("has_backward_hooks")
def a_hook_shows_until_it_is_removed():
    x = 2 * leaf(1)
    assert not private.has_backward_hooks(x)
    with x.register_hook(lambda cotangent: None):
        assert private.has_backward_hooks(x)
    assert not private.has_backward_hooks(x)


@checks("backward_retains_graph")
def a_retained_graph_is_never_taken_for_a_freed_one():
    assert seen_in_backward(lambda _: private.backward_retains_graph(), retain_graph=True)


@checks("in_backward")
def a_backward_pass_shows():
    assert not private.in_backward()
    assert seen_in_backward(lambda _: private.in_backward())


@checks("delayed_error")
def a_delayed_error_waits_for_the_gradient():
    for count in (1, 2):
        aliases = private.delayed_error("too late", (leaf(1),) * count)
        assert [alias.item() for alias in aliases] == [1] * count
        with pytest.raises(RuntimeError, match="too late"):
            aliases[0].backward()


@checks("top_saved_tensor_hooks has_saved_tensor_hooks without_saved_tensor_hooks")
def saved_tensor_hooks_are_lifted_and_put_back():
    outer, inner = [], []
    assert not private.has_saved_tensor_hooks()
    with saved_tensors_hooks(outer.append, id):
        with saved_tensors_hooks(inner.append, id):
            assert private.top_saved_tensor_hooks(False) == (inner.append, id)
            with private.without_saved_tensor_hooks():
                assert not private.has_saved_tensor_hooks()
                leaf(1).exp()
            leaf(2).exp()
        leaf(3).exp()
    assert ([len(t) for t in inner], [len(t) for t in outer]) == ([2], [3])


@checks("in_dual_level")
def a_dual_level_shows():
    assert not private.in_dual_level()
    with forward_ad.dual_level():
        assert private.in_dual_level()
    assert seen_inside(jvp, lambda _: private.in_dual_level())
    assert not seen_inside(torch.func.grad, lambda _: private.in_dual_level())


@checks("is_forward_ad_enabled set_forward_ad_enabled")
def forward_mode_is_turned_off_and_on():
    with forward_ad.dual_level():
        x = forward_ad.make_dual(torch.ones(1), torch.ones(1))
        with private.set_forward_ad_enabled(False):
            assert not private.is_forward_ad_enabled()
            y = 2 * x
        assert private.is_forward_ad_enabled()
        assert forward_ad.unpack_dual(y).tangent is None


@checks("reusing_dual_level")
def jvp_runs_inside_a_dual_level():
    with forward_ad.dual_level(), private.reusing_dual_level():
        assert jvp(torch.square)(torch.tensor(3.0)) == 18
    assert jvp(torch.square)(torch.tensor(3.0)) == 18


@checks("in_transform transform_level transform_stack Transform")
def open_transforms_are_listed():
    def nested(function):
        inner = torch.func.grad(jvp(function))
        return torch.vmap(inner, randomness="different")

    def probe(_):
        return private.in_transform(), private.transform_level(), private.transform_stack()

    assert probe(None) == (False, None, [])
    stack = [("Vmap", "different"), ("Grad", None), ("Jvp", None)]
    assert seen_inside(nested, probe) == (True, 3, stack)
    assert seen_inside(torch.func.functionalize, probe) == (True, 1, [("Functionalize", None)])


@checks("without_transforms")
def plain_tensors_can_be_made_under_a_transform():
    def probe(_):
        with private.without_transforms():
            inside = private.is_wrapped(torch.ones(1))
        return inside, private.is_wrapped(torch.ones(1))

    assert seen_inside(torch.func.grad, probe) == (False, True)


@checks("is_wrapped unwrap wrapper_level is_vmap_wrapper batch_dim")
def wrappers_are_taken_apart():
    plain = torch.ones(2, 3)
    assert not private.is_wrapped(plain)
    assert not private.is_vmap_wrapper(plain)
    assert private.wrapper_level(plain) < 0

    def probe(x):
        batched = private.unwrap(x)
        assert private.is_wrapped(x)
        assert (private.is_vmap_wrapper(x), private.is_vmap_wrapper(batched)) == (False, True)
        assert (private.wrapper_level(x), private.wrapper_level(batched)) == (2, 1)
        assert private.batch_dim(batched) == 1
        return private.unwrap(batched)

    assert seen_inside(lambda f: torch.vmap(torch.func.grad(f), 1), probe, plain) is plain


@checks("is_legacy_batched")
def batched_cotangents_are_told_apart():
    assert seen_in_backward(private.is_legacy_batched, is_grads_batched=True)
    assert not seen_in_backward(private.is_legacy_batched)
    assert not seen_inside(torch.vmap, private.is_legacy_batched)


@checks("single_level_autograd_function SingleLevelFunction")
def a_function_applies_at_one_level():
    base = private.SingleLevelFunction
    if base is torch.autograd.Function and not private.APPLY_CALLS_BASE:
        return  # such a Function raises inside a transform

    class AtOneLevel(base):
        forward = staticmethod(lambda ctx, x: 2 * x)

    def probe(x):
        with private.single_level_autograd_function():
            return super(base, AtOneLevel).apply(x).requires_grad

    assert seen_inside(torch.func.grad, probe)


@checks("wrapping_function_apply APPLY_CALLS_BASE")
def a_wrapped_function_gives_its_results():
    with private.wrapping_function_apply(lambda apply, cls, *args: apply(*args)):
        assert Doubling.apply(leaf(1)).requires_grad
    assert Doubling.apply(leaf(1)).requires_grad


@checks("parse_schema")
def a_schema_has_its_parameters():
    schema = private.parse_schema("aten::add_.Tensor(Tensor(a!) self, *, int alpha=1) -> Tensor")
    assert (schema.name, schema.overload_name, schema.is_mutable) == ("aten::add_", "Tensor", True)
    alpha = schema.arguments[1]
    assert (alpha.name, alpha.kwarg_only, alpha.default_value) == ("alpha", True, 1)


@checks("disable_torch_function")
def calls_are_hidden_from_function_modes():
    with CallLog() as log, private.disable_torch_function():
        torch.ones(1)
    assert not log.calls


def assert_is_a_stack(make, count, modes, pop, push):
    assert (count(), modes()) == (0, [])
    with make() as outer, make() as inner:
        assert (count(), modes()) == (2, [outer, inner])
        popped = pop()
        with contextlib.ExitStack() as stack:
            stack.callback(torch_push(popped), popped)  # even if `push` refuses
            assert (popped, modes()) == (inner, [outer])
            push(popped)
            stack.pop_all()
        assert modes() == [outer, inner]


def torch_push(mode):
    is_function_mode = isinstance(mode, TorchFunctionMode)
    return (torch.overrides if is_function_mode else torch.utils._python_dispatch)._push_mode


@checks("function_mode_count function_modes pop_function_mode push_function_mode")
def function_modes_form_a_stack():
    count, modes = private.function_mode_count, private.function_modes
    assert_is_a_stack(CallLog, count, modes, private.pop_function_mode, private.push_function_mode)


@checks("dispatch_mode_count dispatch_modes pop_dispatch_mode push_dispatch_mode")
def dispatch_modes_form_a_stack():
    count, modes = private.dispatch_mode_count, private.dispatch_modes
    assert_is_a_stack(Passing, count, modes, private.pop_dispatch_mode, private.push_dispatch_mode)
    with FakeTensorMode():
        assert count() == 1


@checks("TorchDispatchMode")
def a_dispatch_mode_sees_operators():
    class Naming(private.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            names.append(str(func))
            return func(*args, **(kwargs or {}))

    names, x = [], torch.ones(1)
    with Naming():
        x.exp()
    assert names == ["aten.exp.default"]


@checks("OwnDispatchMode")
def our_dispatch_modes_are_hidden_from_dynamo_only_if_it_is_there():
    class Watching(private.OwnDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    for is_imported in (False, True):
        with mock.patch.object(private, "dynamo_is_imported", return_value=is_imported), Watching():
            assert torch.zeros(1).exp() == 1
        assert hasattr(Watching.__torch_dispatch__, "__wrapped__") == is_imported


@checks("is_selective_checkpoint_mode")
def both_passes_of_a_selective_checkpoint_are_known():
    modes = checkpoint.create_selective_checkpoint_contexts([])
    assert list(map(private.is_selective_checkpoint_mode, modes)) == [True, True]
    assert not private.is_selective_checkpoint_mode(Passing())


@checks("tracer_mode")
def each_tracers_mode_is_found():
    with Passing():
        assert [private.tracer_mode(kind) for kind in ("PROXY", "FAKE", "FUNCTIONAL")] == [None] * 3
    assert seen_inside(make_fx, lambda _: private.tracer_mode("PROXY")) is not None
    with FakeTensorMode() as mode:
        assert private.tracer_mode("FAKE") is mode
        assert mode.allow_non_fake_inputs is False
    with FunctionalTensorMode() as mode:
        assert private.tracer_mode("FUNCTIONAL") is mode


@checks("in_pre_dispatch_trace")
def a_trace_before_autograd_shows():
    assert not private.in_pre_dispatch_trace()
    tracer = functools.partial(make_fx, pre_dispatch=True)
    assert seen_inside(tracer, lambda _: private.in_pre_dispatch_trace())


@checks("in_jit_trace")
def a_jit_trace_shows():
    if "trace" not in torch.jit.__all__:
        return

    def tracer(function):
        return lambda x: torch.jit.trace(function, x, check_trace=False)

    assert not private.in_jit_trace()
    with warnings.catch_warnings(action="ignore"):  # it is deprecated
        assert seen_inside(tracer, lambda _: private.in_jit_trace())


@checks("new_fake_mode")
def a_fake_tensor_meets_real_ones():
    with private.new_fake_mode():
        fake = torch.empty(2**40)
    assert (fake + torch.ones(1)).shape == (2**40,)
    with pytest.raises(RuntimeError, match="data pointer"):
        fake.data_ptr()


@checks("is_tracer_tensor without_fake_mode")
def fake_and_functional_tensors_are_told_apart():
    with FakeTensorMode():
        with private.without_fake_mode():
            real = torch.ones(1)
        assert private.is_tracer_tensor(torch.ones(1))
    assert not private.is_tracer_tensor(real)
    with FunctionalTensorMode():
        assert private.is_tracer_tensor(FunctionalTensor.to_functional(real))


@checks("dynamo_is_imported dynamo_frame_callback")
def dynamo_shows_after_a_graph_break():
    seen = []

    @torch.compiler.disable(recursive=False)
    def probe():
        seen.append(bool(private.dynamo_frame_callback()))

    assert private.dynamo_is_imported() == ("torch._dynamo" in sys.modules)
    torch.compile(lambda: probe(), backend="eager")()
    assert private.dynamo_is_imported()
    assert seen == [True]


_NAMES = (f"probe_{n}" for n in itertools.count())


@checks("redispatch_below_autograd with_autograd_keys destroy_library")
def an_operator_goes_below_autograd_and_back():
    def kernel(x):
        seen.append(x.exp().requires_grad)
        with private.with_autograd_keys():
            seen.append(x.exp().requires_grad)
        return x.detach().clone()

    def autograd(keys, x):
        return private.redispatch_below_autograd(operator, keys, x)

    seen, name = [], next(_NAMES)
    library = torch.library.Library("revstep_tests", "FRAGMENT")
    library.define(f"{name}(Tensor x) -> Tensor")
    library.impl(name, kernel, "CompositeExplicitAutograd")
    library.impl(name, autograd, "Autograd", with_keyset=True)
    operator = getattr(torch.ops.revstep_tests, name).default
    operator(leaf(1))
    assert seen == [False, True]
    private.destroy_library(library)
    assert not hasattr(torch.ops.revstep_tests, name)


@checks("decomposition")
def an_operator_is_written_with_simpler_ones():
    x = torch.arange(3.0)
    silu = private.decomposition(torch.ops.aten.silu.default)
    torch.testing.assert_close(silu(x), x * x.sigmoid())
    assert private.decomposition(torch.ops.aten.sort.default) is None


class NotesItsLoading:
    def __getstate__(self):
        return {"legacy": None}

    def __setstate__(self, state):
        self.legacy = private.in_legacy_load()


@checks("in_legacy_load")
def the_older_file_format_is_told_apart():
    assert not private.in_legacy_load()
    for zipped in (True, False):
        file = io.BytesIO()
        torch.save(NotesItsLoading(), file, _use_new_zipfile_serialization=zipped)
        file.seek(0)
        assert torch.load(file, weights_only=False).legacy == (not zipped)


@checks("MODULE_TABLES MODULE_HOOK_TABLES module_tables global_module_hooks")
def a_modules_parts_and_hooks_are_found():
    module = torch.nn.BatchNorm1d(1)
    module.child = torch.nn.Identity()
    parameters, buffers, children = private.module_tables(module)
    assert parameters["weight"] is module.weight
    assert buffers["running_mean"] is module.running_mean
    assert children == {"child": module.child}
    module.register_forward_hook(min)
    module.register_forward_pre_hook(max)
    hooks = [list(vars(module)[name].values()) for name in private.MODULE_HOOK_TABLES]
    assert hooks == [[min], [max]]
    registry = torch.nn.modules.module
    with registry.register_module_forward_hook(min), registry.register_module_forward_pre_hook(max):
        assert private.global_module_hooks() == [min, max]
    assert private.global_module_hooks() == []


@checks("DeviceAwareModule")
def a_module_is_told_where_it_moves():
    class Noting(private.DeviceAwareModule):
        def _convert(self, convert):
            self.device = convert(torch.ones(1)).device

    module = Noting()
    module.weight = torch.nn.Parameter(torch.ones(1))
    torch.nn.Sequential(module).to("meta")
    assert module.device == module.weight.device == torch.device("meta")


_Pair = collections.namedtuple("_Pair", "u v")


@checks("tree_flatten_with_path tree_leaves keystr TreeSpec")
def a_pytree_is_flattened_and_rebuilt():
    tree = [{"b": 1, "a": None}, _Pair(2, (3,))]
    pairs, structure = private.tree_flatten_with_path(tree)
    names = [private.keystr(path) for path, _ in pairs]
    assert names == ["[0]['b']", "[0]['a']", "[1].u", "[1].v[0]"]
    assert private.tree_leaves(tree) == [leaf for _, leaf in pairs] == [1, None, 2, 3]
    assert isinstance(structure, private.TreeSpec)
    assert structure.unflatten([1, None, 2, 3]) == tree
    assert structure.flatten_up_to([{"a": 5, "b": 4}, _Pair(6, (7,))]) == [4, 5, 6, 7]
