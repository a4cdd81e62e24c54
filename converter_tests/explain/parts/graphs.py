"""Any set of a model's exported operators as a model of its own, fed real activations."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx, nn
from torch.export.graph_signature import InputKind

from ...core.errors import CaseError
from ...model.exporting import export, module_of, source_of
from ...model.flat import Flat, Tensors, tensors_in

_ASSUMPTIONS = (torch.ops.aten._assert_scalar.default, torch.ops.aten.sym_constrain_range_for_size.default)


class Exported:
    """The graph is not decomposed, so its operators are the ones that the converter would meet."""

    def __init__(self, flat: Flat, example: Tensors) -> None:
        program = export(flat, example)
        self._module = program.graph_module
        _drop_assumptions(program.graph)
        self.nodes = {node.name: node for node in program.graph.nodes}
        stored = {**program.state_dict, **program.constants}
        specs = program.graph_signature.input_specs
        self._weights = {s.arg.name: stored[str(s.target)] for s in specs if s.kind is not InputKind.USER_INPUT}
        self._constant: set[fx.Node] = set()
        for node in self.nodes.values():
            derived = node.op in ("call_function", "get_attr") and set(node.all_input_nodes) <= self._constant
            if derived or node.name in self._weights:
                self._constant.add(node)

    def operators(self) -> tuple[str, ...]:
        """Those that depend on an input. What is computed from weights alone goes with its users."""
        return tuple(
            name
            for name, node in self.nodes.items()
            if node.op == "call_function"
            and node not in self._constant
            and node.target is not operator.getitem
            and tensors_in(node.meta.get("val"))
        )

    def _closure(self, names: Sequence[str]) -> list[fx.Node]:
        """The named nodes, the items of their tuples, and the constants and sizes that they use."""
        chosen = {self.nodes[name] for name in names}
        for node in self.nodes.values():
            if node.target is operator.getitem and node.args[0] in chosen and node.users:
                chosen.add(node)
        for node in reversed(self.nodes.values()):
            if node in chosen:
                needed = (
                    one for one in node.all_input_nodes if one in self._constant or not tensors_in(one.meta.get("val"))
                )
                chosen.update(needed)
        for node in self.nodes.values():  # writes into a constant, such as a mask being filled
            if node in self._constant and (_writes(node) or _is_view(node)) and node.args[0] in chosen:
                chosen.update(self._ancestors(node))
        return [node for node in self.nodes.values() if node in chosen]

    def _ancestors(self, node: fx.Node) -> set[fx.Node]:
        return {node}.union(*map(self._ancestors, node.all_input_nodes))

    def cut(self, names: Sequence[str], samples: Sequence[Tensors]) -> tuple[fx.GraphModule, list[Tensors]]:
        kept = self._closure(names)
        inside = set(kept)
        first_use: dict[fx.Node, fx.Node] = {}
        for node in kept:
            for source in node.all_input_nodes:
                if source not in inside:
                    first_use.setdefault(source, node)
        graph = fx.Graph()
        holder = nn.Module()
        copies = {source: graph.placeholder(f"x{index}") for index, source in enumerate(first_use)}
        for node in kept:
            if node.op == "get_attr":
                raise CaseError("the graph has control flow, which cannot be cut")
            if node.name in self._weights:
                name = f"w{len([*holder.parameters(), *holder.buffers()])}"
                weight = self._weights[node.name]
                # As they are: a transposed view can be the very thing that the converter gets wrong.
                setattr(holder, name, weight if isinstance(weight, nn.Parameter) else nn.Buffer(weight.detach()))
                copies[node] = graph.get_attr(name)
            else:
                copies[node] = graph.node_copy(node, copies.__getitem__)
                copies[node].meta = {}
        ends = [
            node
            for node in kept
            if node not in self._constant
            and isinstance(node.meta.get("val"), torch.Tensor)
            and (not node.users or any(user not in inside and _matters(user) for user in node.users))
        ]
        graph.output(tuple(copies[node] for node in ends))
        return fx.GraphModule(holder, graph).eval(), [self._activations(first_use, sample) for sample in samples]

    @torch.no_grad()
    def _activations(self, first_use: dict[fx.Node, fx.Node], sample: Tensors) -> Tensors:
        """Each value as its first user sees it, since it may be written to before or after."""
        values: dict[fx.Node, torch.Tensor] = {}

        class Recorder(fx.Interpreter):
            def run_node(self, node: fx.Node) -> Any:
                for source in node.all_input_nodes:
                    if first_use.get(source) is node:
                        values[source] = self.env[source].detach().contiguous().clone()
                return super().run_node(node)

        inputs = iter(sample)
        placeholders = (name for name, node in self.nodes.items() if node.op == "placeholder")
        Recorder(self._module).run(
            *(self._weights[n] if n in self._weights else next(inputs).clone() for n in placeholders)
        )
        return tuple(values[source] for source in first_use)

    def module_of(self, names: Sequence[str]) -> str:
        """The innermost submodule that holds all of the operators."""
        return module_of([self.nodes[name] for name in names])

    def lines_of(self, names: Sequence[str]) -> set[str]:
        return {self.source_of([name]) for name in names}

    def source_of(self, names: Sequence[str]) -> str:
        """The line of the last operator, where the wrong value appears."""
        return source_of([self.nodes[name] for name in names])

    def describe(self, name: str) -> str:
        """``aten.conv2d(input=f32[1,3,8,8], ..., stride=[2, 2]) -> f32[1,4,3,3]``"""
        node = self.nodes[name]
        schema = getattr(node.target, "_schema", None)
        labels = [argument.name for argument in schema.arguments] if schema else []
        given = [*zip([*labels, *[""] * len(node.args)], node.args, strict=False), *node.kwargs.items()]
        arguments = ", ".join(
            f"{label}={_show(value)}" if label not in ("", "self") else _show(value) for label, value in given
        )
        return f"{str(node.target).removesuffix('.default')}({arguments}) -> {_show(node)}"


def _drop_assumptions(graph: fx.Graph) -> None:
    """Export asserts what it assumed of each size that depends on the data, such as that NMS keeps two boxes.

    The model itself runs on inputs that break those assumptions, and so must its parts.
    """
    for node in reversed(graph.nodes):
        is_unused_size = isinstance(node.meta.get("val"), torch.SymInt | torch.SymBool) and not node.users
        if node.target in _ASSUMPTIONS or is_unused_size:
            graph.erase_node(node)


def _matters(user: fx.Node) -> bool:
    """Whether a use is more than an assertion."""
    return user.op == "output" or user.meta.get("val") is not None


def _writes(node: fx.Node) -> bool:
    return bool(node.args) and getattr(getattr(node.target, "_schema", None), "is_mutable", False)


def _is_view(node: fx.Node) -> bool:
    """Of a kind that something later writes through."""
    return (
        bool(node.args)
        and getattr(node.target, "is_view", False)
        and any(_writes(u) or _is_view(u) for u in node.users)
    )


def _show(value: Any) -> str:
    value = value.meta.get("val") if isinstance(value, fx.Node) else value
    if isinstance(value, torch.Tensor):
        dtype = str(value.dtype).removeprefix("torch.").replace("float", "f").replace("int", "i")
        return f"{dtype}[{','.join(map(str, value.shape))}]" + ("" if value.is_contiguous() else " strided")
    return f"[{', '.join(map(_show, value))}]" if isinstance(value, list | tuple) else repr(value)
