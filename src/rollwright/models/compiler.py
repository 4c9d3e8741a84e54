"""`torch.compile` as a run uses it: cached between runs, rounding as eager code does, and never needed."""

import functools
import logging
import os
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.passes.split_module import split_module
from torch.utils.checkpoint import _StopRecomputationError

from rollwright.models.out_of_memory import is_out_of_memory

log = logging.getLogger(__name__)

MOST_GRAPHS = 64
"""Of one function. Each kind of layer takes a few: for the engine, the learner, the reference, and a single token."""
_OPTIONS = {
    "emulate_precision_casts": True,  # or fused operators would skip the roundings that eager ones make
    "deterministic": True,  # or timings would choose among kernels that sum in different orders
}
_FAILED = "Compilation failed, so the run goes on without it, more slowly. model.compile = false skips it. %s"

_eager_operators: dict[Any, Callable[..., Tensor]] = {}
_graphs_begun: ContextVar[int] = ContextVar("graphs_begun", default=0)
_failed: set[Hashable] = set()


class Compiled:
    """A function that is traced whole. Sizes are fixed, except those that `mark_tokens` has marked."""

    def __init__(self, function: Callable[..., Any], eager: Callable[..., Any] | None = None) -> None:
        """`eager` stands in for `function` where that cannot be compiled."""
        self._function, self._eager = function, eager or function

    def __call__(self, *args: Any, kind: Hashable = None) -> Any:
        """Once a `kind` of call has failed to compile, it is not tried again."""
        if (self, kind) in _failed:
            return self._run_cached(*args)
        begun = _graphs_begun.get()
        try:
            # A backward pass is otherwise compiled when it first runs, which is too late to do without it.
            with (
                torch._dynamo.config.patch(recompile_limit=MOST_GRAPHS),
                torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
            ):
                return self._compiled(*args)
        except _StopRecomputationError:  # how PyTorch ends a layer's second run early, also where it is run eagerly
            raise
        except Exception as error:
            if _graphs_begun.get() != begun or is_out_of_memory(error):
                raise
            reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
        result = self._eager(*args)  # if this raises too, the compiler was not at fault
        if not _failed:
            log.warning(_FAILED, reason)
        _failed.add((self, kind))
        return result

    @functools.cached_property
    def _compiled(self) -> Callable[..., Any]:
        _use_lasting_cache()
        return torch.compile(self._function, backend=_backend, fullgraph=True, dynamic=False)

    @functools.cached_property
    def _run_cached(self) -> Callable[..., Any]:
        """What was compiled before a failure stays in use, since a recomputed layer must run as it first did."""
        run: Callable[..., Any] = torch._dynamo.run(self._eager)
        return run


def mark_tokens(tensor: Tensor, axis: int) -> None:
    """Let one graph serve all lengths of an axis. PyTorch makes one more for the length 1."""
    torch._dynamo.maybe_mark_dynamic(tensor, axis)


def eager_operator(name: str, function: Callable[..., Tensor], fake: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Make an operator by which compiled code calls any Python. Autograd follows it as it follows eager code.

    `function` must return a contiguous tensor of the shape that `fake` gives. That may need a gradient only if one
    of its arguments does.
    """
    operator = torch.library.custom_op(f"rollwright::{name}", function, mutates_args=())
    operator.register_fake(fake)
    overload: Callable[..., Tensor] = getattr(torch.ops.rollwright, name).default
    _eager_operators[overload] = function
    return overload


def _backend(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    calls = [node for node in graph.graph.nodes if node.target in _eager_operators]
    learns = any(_example(node).requires_grad for node in calls)
    compiled = _compile_around(graph, calls) if learns else compile_graph(graph, inputs)

    def run(*args: Any) -> Any:
        _graphs_begun.set(_graphs_begun.get() + 1)
        return compiled(*args)

    return run


def _compile_around(graph: fx.GraphModule, calls: Sequence[fx.Node]) -> Callable[..., Any]:
    """Cut the graph at each call of an eager operator, which has no backward formula, and compile the other pieces."""
    places, place = {}, 0
    for node in graph.graph.nodes:
        places[node] = place + (node in calls)
        place += 2 * (node in calls)
    whole = split_module(graph, graph, places.__getitem__, keep_original_order=True)
    for node in whole.graph.find_nodes(op="call_module"):
        piece: Any = whole.get_submodule(str(node.target))
        if call := next((each for each in piece.graph.nodes if each.target in _eager_operators), None):
            call.target = _eager_operators[call.target]
            piece.recompile()
        else:
            vars(whole)[node.target] = _compile_piece(piece)
    return whole


def _compile_piece(piece: fx.GraphModule) -> Callable[..., Any]:
    output = piece.graph.output_node()
    is_single = not isinstance(output.args[0], tuple)
    if is_single:
        output.args = (output.args,)
        piece.recompile()
    compiled = compile_graph(piece, [_example(node) for node in piece.graph.find_nodes(op="placeholder")])
    return (lambda *args: compiled(*args)[0]) if is_single else compiled


def _example(node: fx.Node) -> Any:
    return node.meta["example_value"]


def compile_graph(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx  # seconds of imports

    compiled: Any = compile_fx(graph, inputs, config_patches=_OPTIONS)
    return compiled  # type: ignore[no-any-return]


def _use_lasting_cache() -> None:
    """Inductor's own is among the temporary files. Its import sets the variable to that, unless the user has set it."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    if cache_dir() == default_cache_dir():
        with suppress(OSError, RuntimeError):  # there may be no home to write to
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rollwright" / "inductor"
            folder.mkdir(parents=True, exist_ok=True)
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
