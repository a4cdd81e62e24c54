"""Makes programs, from a whole model with torch.export or from a small function by watching it run.

Either way constants are folded, copies are dropped, and all that only changes a shape is one `reshape`.
"""

import contextlib
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tag, Tensor, fx
from torch._ops import OpOverload
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from ...core.errors import CaseError
from ...core.recording import Operation, intercept
from ...model.exporting import export, module_of, source_of
from ...targets.interface import Model
from .program import Location, Program, Step, Value, aten, without_unread

_COPIES = {"alias", "clone", "contiguous", "detach", "lift_fresh", "lift_fresh_copy", "resolve_conj", "dropout"}
_RESHAPES = {"view", "_unsafe_view", "view_copy", "reshape", "view_as", "reshape_as", "flatten", "unflatten"}
_RESHAPES |= {"squeeze", "unsqueeze"}
_CASTS = {"to", "_to_copy", "type_as"}
_FROM_SHAPE = {"zeros_like", "ones_like", "full_like", "empty_like", "new_zeros", "new_ones", "new_full", "new_empty"}
_INVERSES = {"view_as_real": "view_as_complex", "view_as_complex": "view_as_real"}


class Builder:
    def __init__(self) -> None:
        self._steps: list[Step] = []
        self._makers: dict[Value, Step] = {}

    def program(self, inputs: Sequence[Value], outputs: Sequence[Any]) -> Program:
        return without_unread(Program(tuple(inputs), tuple(self._steps), tuple(map(_plain, outputs))))

    def inline(self, program: Program, operands: Sequence[Any], place: Location) -> list[Any]:
        """Add a program's steps, and return its outputs."""

        def add(step: Step, values: Mapping[Value, Any]) -> dict[Value, Any]:
            return self.add_like(step, values, place)

        return list(program.run(operands, add))

    def add_like(self, step: Step, values: Mapping[Value, Any], place: Location) -> dict[Value, Any]:
        """Add a step of another program, with `values` in place of what it reads."""
        results = [value or Value() for value in step.results]
        return step.named(self.add(step.op, *step.arguments(values), results, place))

    def add(
        self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], results: Sequence[Value], place: Location
    ) -> Any:
        """Return what stands for the operator's results. `results` give their shapes and types."""
        step = Step(op, *_in_full(op, args, kwargs), tuple(Value(one.shape, one.dtype) for one in results), place)
        if not step.reads and Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
            return op(*args, **kwargs)
        if isinstance(op, OpOverload) and results and (simpler := self._simplified(step)) is not None:
            return simpler
        args, kwargs = pytree.tree_map_only(Tensor, _plain, (step.args, dict(step.kwargs)))
        step = Step(op, tuple(args), kwargs, step.results, place)
        self._steps.append(step)
        self._makers.update(dict.fromkeys(step.writes, step))
        return list(step.results)

    def _simplified(self, step: Step) -> Any:
        """Return what stands for a step that has a plainer form. Converters know those better."""
        x = step.args[0] if step.args else None
        result = step.writes[0]
        maker = self._makers.get(x) if isinstance(x, Value) else None

        def instead(op: Any, *args: Any) -> Any:
            return self.add(op, args, {}, [result], step.place)

        if step.name in _COPIES:
            return x
        if Tag.pointwise in getattr(step.op, "tags", ()) and (operands := self._unexpanded(step)):
            return self.add(step.op, operands, step.kwargs, [result], step.place)
        if step.name in _CASTS and isinstance(x, Value):
            if x.dtype == result.dtype:
                return x
            if maker and maker.name == "to" and _is_widening(maker) and maker.args[0].dtype == result.dtype:
                return maker.args[0]
            return None if step.op is aten.to.dtype else instead(aten.to.dtype, x, result.dtype)
        if step.name in _RESHAPES and isinstance(x, Value) and x.dtype == result.dtype:
            return self._reshaped(step, maker)
        if maker and maker.name == _INVERSES.get(step.name):
            return maker.args[0]
        if step.name == "_native_batch_norm_legit_no_training":
            return instead(aten.batch_norm.default, *step.args[:5], False, *step.args[5:], False)
        if step.name == "copy" and None not in result.shape:
            source = step.args[1]
            source = self.add(
                aten.to.dtype, (source, result.dtype), {}, [Value(source.shape, result.dtype)], step.place
            )
            return instead(aten.expand.default, pytree.tree_leaves(source)[0], list(result.shape))
        if step.name == "expand" and isinstance(x, Value) and None not in result.shape:
            grows = torch.Size(x.shape).numel() != torch.Size(result.shape).numel()  # type: ignore[arg-type]
            return None if grows else instead(aten.reshape.default, x, list(result.shape))
        if step.name in _FROM_SHAPE and None not in result.shape:
            blanks = {
                value: torch.zeros([size or 1 for size in value.shape], dtype=value.dtype) for value in step.reads
            }
            constant = step.run(blanks)[result]
            return constant.zero_() if "empty" in step.name else constant.reshape(result.shape)
        return None

    def _unexpanded(self, step: Step) -> list[Any]:
        """Return a pointwise step's operands without an `expand` that broadcasting does anyway, if there is one."""
        shape = step.writes[0].shape
        operands = list(step.args)
        for place, operand in enumerate(step.args):
            maker = self._makers.get(operand) if isinstance(operand, Value) else None
            others = [getattr(other, "shape", None) for other in step.args if other is not operand]
            is_implied = None not in shape and shape in others
            if is_implied and maker and maker.name == "expand" and len(maker.args[0].shape) == len(shape):
                operands[place] = maker.args[0]
                return operands
        return []

    def _reshaped(self, step: Step, maker: Step | None) -> Any:
        x, result = step.args[0], step.writes[0]
        if result.shape.count(None) > 1:
            is_view = step.name in ("view", "_unsafe_view")  # which would refuse some strides
            return self.add(aten.reshape.default, step.args, {}, [result], step.place) if is_view else None
        shape = [-1 if size is None else size for size in result.shape]
        if x.shape == result.shape:
            return x
        if maker and maker.op is aten.reshape.default:
            return self.add(aten.reshape.default, (maker.args[0], shape), {}, [result], step.place)
        if step.op is aten.reshape.default and step.args[1] == shape:
            return None
        return self.add(aten.reshape.default, (x, shape), {}, [result], step.place)


def _is_widening(cast: Step) -> bool:
    return (cast.args[0].dtype, cast.writes[0].dtype) in ((torch.int32, torch.int64), (torch.float32, torch.float64))


def _plain(constant: Any) -> Any:
    """Converters get strided constants wrong, and trace those of inference mode badly."""
    if not isinstance(constant, Tensor) or (constant.is_contiguous() and not constant.is_inference()):
        return constant
    with torch.inference_mode(False):
        return constant.clone(memory_format=torch.contiguous_format)


def _in_full(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the arguments with all the positional ones in their places, and with their defaults."""
    if not isinstance(op, OpOverload):
        return tuple(args), dict(kwargs)
    rest = [formal for formal in op._schema.arguments if not formal.kwarg_only][len(args) :]
    keywords = dict(kwargs)
    given = [*args, *(keywords.pop(formal.name, formal.default_value) for formal in rest)]
    return tuple(list(one) if isinstance(one, list | tuple) else one for one in given), keywords


@torch.no_grad()
def exported(model: Model) -> Program:
    """Return a whole model as a program in which nothing is written in place."""
    program = export(model.module, model.example, model.dynamic_axes).run_decompositions({})
    signature = program.graph_signature
    if any(spec.kind is not OutputKind.USER_OUTPUT for spec in signature.output_specs):
        raise CaseError("the model changes its own tensors in each call; pass that state in and return it instead")
    stored = {**program.state_dict, **program.constants}
    weights = {
        one.arg.name: stored[str(one.target)] for one in signature.input_specs if one.kind is not InputKind.USER_INPUT
    }
    builder = Builder()
    inputs: list[Value] = []
    known: dict[fx.Node, Any] = {}
    for node in program.graph.nodes:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
        if node.name in weights:
            known[node] = weights[node.name].detach()
        elif node.op == "placeholder":
            known[node] = Value.like(node.meta["val"])
            inputs.append(known[node])
        elif node.op == "get_attr":
            raise CaseError("the model has control flow, such as torch.cond, whose branches cannot be rewritten")
        elif node.op == "output":
            outputs = args[0]
        elif node.target is operator.getitem:
            known[node] = args[0][args[1]]
        elif (example := node.meta.get("val")) is not None:  # the others are assertions
            results = [Value.like(leaf) for leaf in pytree.tree_leaves(example)]
            made = builder.add(node.target, args, kwargs, results, Location(module_of([node]), source_of([node])))
            known[node] = made if isinstance(example, list | tuple) else pytree.tree_leaves(made)[0]
    return builder.program(inputs, outputs)


class Untraceable(Exception):
    """A function does something that no program can."""


def traced(
    function: Callable[..., Any], operands: Sequence[Tensor], resized: Sequence[Sequence[Tensor]] = ()
) -> Program:
    """Return what a function does with some tensors. What it computes from anything else becomes a constant.

    `resized` are the same tensors at other sizes, which show the axes that vary.
    """
    others: list[list[Value]] = []
    for tensors in resized:
        with contextlib.suppress(RuntimeError):  # it is made for one size, and its proof will say so
            others.append(_Tracer().shapes_in(function, tensors))
    return _Tracer(others).program_of(function, operands)


class _Tracer:
    def __init__(self, others: Sequence[Sequence[Value]] = ()) -> None:
        self._builder = Builder()
        self._others = others
        self._seen: list[Value] = []
        self._known: dict[int, tuple[Tensor, Any]] = {}  # it holds each tensor, so that no other gets its id

    def shapes_in(self, function: Callable[..., Any], operands: Sequence[Tensor]) -> list[Value]:
        self.program_of(function, operands)
        return self._seen

    def program_of(self, function: Callable[..., Any], operands: Sequence[Tensor]) -> Program:
        with torch.inference_mode():  # in which operators such as `linear` arrive whole
            copies = [tensor.clone() for tensor in operands]
            inputs = [self._value(tensor) for tensor in copies]
            self._remember(copies, inputs)
            with intercept(self._handle):
                result = function(*copies)
        return self._builder.program(inputs, pytree.tree_map_only(Tensor, self._stand_in, pytree.tree_leaves(result)))

    def _value(self, tensor: Tensor) -> Value:
        twins = [seen[len(self._seen)].shape for seen in self._others if len(self._seen) < len(seen)]
        sizes = zip(tensor.shape, *(shape for shape in twins if len(shape) == tensor.ndim), strict=True)
        self._seen.append(Value(tuple(one[0] if len(set(one)) == 1 else None for one in sizes), tensor.dtype))
        return self._seen[-1]

    def _remember(self, tensors: Sequence[Tensor], stand_ins: Sequence[Any]) -> None:
        self._known.update((id(pair[0]), pair) for pair in zip(tensors, stand_ins, strict=False))

    def _stand_in(self, tensor: Tensor) -> Any:
        return self._known[id(tensor)][1] if id(tensor) in self._known else tensor

    def _handle(self, operation: Operation) -> Any:
        if operation.name == "result_type" or not any(id(tensor) in self._known for tensor in operation.operands):
            return operation.run()
        op = _out_of_place(operation)
        args, kwargs = pytree.tree_map_only(Tensor, self._stand_in, (operation.args, dict(operation.kwargs)))
        result = operation.run()  # other views of a tensor miss a write to it, which the proof would show
        leaves = pytree.tree_leaves(result)
        if not all(isinstance(leaf, Tensor) for leaf in leaves) or op.namespace == "prims":
            raise Untraceable(str(op))
        made = self._builder.add(op, args, kwargs, [self._value(leaf) for leaf in leaves], Location())
        self._remember(leaves, pytree.tree_leaves(made))
        return result


def _out_of_place(operation: Operation) -> OpOverload:
    if not operation.is_in_place:
        return operation.func
    twin = getattr(getattr(aten, operation.name, None), operation.func._overloadname, None)
    if not isinstance(twin, OpOverload) or twin._schema.is_mutable:
        raise Untraceable(str(operation.func))
    return twin
