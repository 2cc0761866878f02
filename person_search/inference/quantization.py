"""Static int8 quantization of convolutional modules, which then run on ONNX Runtime.

The graph is written directly from the module's torch.fx trace, because exporting and quantizing
with the general tools takes longer than searching many frames.
"""

import operator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, fx, nn

from person_search.inference.onnx_graph import create_session
from person_search.models.weights import MAX_INT8_WEIGHT

type Ranges = dict[str, tuple[float, float, int]]  # each node's minimum, maximum and map width

CONTRIB_DOMAIN = "com.microsoft"  # of ONNX Runtime's own operators
OPSETS = {"": 18, CONTRIB_DOMAIN: 1}
IR_VERSION = 9
CLIPPED_FRACTION = 7e-5  # clipping these outliers leaves a finer step for the other values
SAMPLE_STEP = 7  # coprime with the usual channel counts
TO_CHANNELS_FIRST, TO_CHANNELS_LAST = (0, 3, 1, 2), (0, 2, 3, 1)


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return not any(module.children()) and not isinstance(module, nn.Sequential)


def _trace(module: nn.Module) -> fx.GraphModule:
    return fx.GraphModule(module, _Tracer().trace(module))


class ObservedModule(nn.Module):
    """Runs a module in float32, and records the `ranges` of its activations."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.traced = _trace(module)
        self.ranges: Ranges = {}

    def forward(self, x: Tensor) -> Any:
        return _RangeObserver(self.traced, self.ranges).run(x)


class _RangeObserver(fx.Interpreter):
    def __init__(self, traced: fx.GraphModule, ranges: Ranges) -> None:
        super().__init__(traced)
        self.ranges = ranges

    def run_node(self, node: fx.Node) -> Any:
        output = super().run_node(node)
        if isinstance(output, Tensor) and output.numel():
            values = output.permute(TO_CHANNELS_LAST).flatten()
            if any(user.op == "output" for user in node.users):  # max pooling may follow
                low, high = values.aminmax()
            else:
                sample = values[::SAMPLE_STEP]
                rank = 1 + int(CLIPPED_FRACTION * len(sample))
                low = sample.topk(rank, largest=False).values[-1]
                high = sample.topk(rank).values[-1]
            minimum, maximum, width = self.ranges.get(node.name, (0, 0, 0))
            width = max(width, output.shape[3])
            self.ranges[node.name] = min(minimum, float(low)), max(maximum, float(high)), width
        return output


class QuantizedModule(nn.Module):
    """Runs a module in int8, with float inputs and outputs.

    Args:
        module: The module, with its batch norms fused.
        ranges: Its activation ranges, from `ObservedModule`.
        max_weight: The largest integer weight. By default it is the largest that this CPU allows.
    """

    def __init__(self, module: nn.Module, ranges: Ranges, max_weight: int | None = None) -> None:
        super().__init__()
        graph = _StaticGraph(_trace(module), ranges, max_weight or get_max_weight())
        self.levels = graph.levels
        self.session = graph.create_session(
            graph.outputs, rank=4, thread_count=torch.get_num_threads()
        )

    def forward(self, x: Tensor) -> Tensor | dict[str, Tensor]:
        arrays = self.session.run(None, {"x": x.permute(TO_CHANNELS_LAST).numpy()})
        outputs = [torch.from_numpy(array).permute(TO_CHANNELS_FIRST) for array in arrays]
        return dict(zip(self.levels, outputs, strict=True)) if self.levels else outputs[0]


@cache
def get_max_weight() -> int:
    """Return 127, or 64 if this CPU sums pairs of products in 16 bits, as x86 without VNNI does."""
    conv = nn.Conv2d(64, 64, 1, device="meta").to_empty(device="cpu").requires_grad_(False)
    conv.weight.fill_(1 / 64)
    nn.init.zeros_(conv.bias)  # type: ignore[arg-type]  # it has one
    observed = ObservedModule(nn.Sequential(conv))
    ones = torch.ones(1, 64, 8, 8)
    expected = observed(ones)
    actual = QuantizedModule(observed.traced, observed.ranges, 127)(ones)
    return 127 if actual.allclose(expected, 0.02) else MAX_INT8_WEIGHT


class GraphBuilder:
    """Builds an ONNX graph node by node."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.initializers: list[TensorProto] = []

    def add_node(self, op_type: str, *inputs: str | Tensor | float, **attributes: Any) -> str:
        """Append a node whose `inputs` are value names or constants, and return its output name."""
        names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        output_name = f"{op_type}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, names, [output_name], **attributes))
        return output_name

    def create_session(self, output_names: list[str], *, rank: int, thread_count: int) -> Any:
        """Return a CPU session for the graph. Its input "x" and outputs are float32 of `rank`."""
        graph_input, *outputs = (
            helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * rank)
            for name in ("x", *output_names)
        )
        graph = helper.make_graph(self.nodes, "module", [graph_input], outputs, self.initializers)
        opsets = [helper.make_opsetid(domain, version) for domain, version in OPSETS.items()]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
        return create_session(model.SerializeToString(), thread_count)

    def _add_constant(self, value: Tensor | float) -> str:
        """Add an initializer. A float is a scale, and an int is a uint8 zero point."""
        scalar_type = np.uint8 if isinstance(value, int) else np.float32
        array = (
            value.numpy(force=True) if isinstance(value, Tensor) else np.array(value, scalar_type)
        )
        name = f"constant{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(array, name))
        return name


class _QuantizedValue(NamedTuple):
    name: str
    scale: float
    zero_point: int


class _StaticGraph(GraphBuilder):
    def __init__(self, traced: fx.GraphModule, ranges: Ranges, max_weight: int) -> None:
        super().__init__()
        self.modules = dict(traced.named_modules())
        self.ranges = ranges
        self.max_weight = max_weight
        *nodes, output = traced.graph.nodes
        values: dict[fx.Node, _QuantizedValue] = {}
        for node in nodes:
            values[node] = self._convert_node(
                node, [*map(values.__getitem__, node.all_input_nodes)]
            )
        self.levels = list(output.args[0]) if isinstance(output.args[0], dict) else []
        self.outputs = [
            self.add_node(
                "Transpose", self.add_node("DequantizeLinear", *values[node]), perm=TO_CHANNELS_LAST
            )
            for node in output.all_input_nodes
        ]

    def _convert_node(self, node: fx.Node, inputs: list[_QuantizedValue]) -> _QuantizedValue:
        module = self._get_module(node)
        if isinstance(module, nn.ReLU | nn.Identity):  # a range that starts at 0 applies the ReLU
            return inputs[0]
        if isinstance(module, nn.MaxPool2d):
            name = self.add_node(
                "MaxPool",
                inputs[0].name,
                kernel_shape=[module.kernel_size] * 2,
                strides=[module.stride] * 2,
                pads=[module.padding] * 4,
            )
            return inputs[0]._replace(name=name)
        qparams = self._get_qparams(node)
        if node.op == "placeholder":
            quantized = self.add_node("QuantizeLinear", "x", *qparams)
            name = self.add_node("Transpose", quantized, perm=TO_CHANNELS_FIRST)
        elif node.target is operator.add:
            operands = *inputs[0], *inputs[1]
            name = self.add_node("QLinearAdd", *operands, *qparams, domain=CONTRIB_DOMAIN)
        else:
            assert isinstance(module, nn.Conv2d), f"{node.name} has no int8 operator"
            _, _, width = self.ranges[node.all_input_nodes[0].name]
            name = self._add_conv(module, inputs[0], width, qparams)
        return _QuantizedValue(name, *qparams)

    def _add_conv(
        self, conv: nn.Conv2d, x: _QuantizedValue, width: int, qparams: tuple[float, int]
    ) -> str:
        assert conv.bias is not None
        weight = conv.weight.detach()
        bias = conv.bias.detach() / x.scale
        if width == 1:  # a narrow RoI, on which the kernel's other columns only read padding
            weight = weight.narrow(3, weight.shape[3] // 2, 1)
        pads = [size // 2 for size in weight.shape[2:]] * 2
        scales = weight.abs().amax((1, 2, 3)) / (self.max_weight - 0.01)
        # A dead channel's weights vanish, and its bias must still fit in 32 bits.
        scales = scales.maximum(bias.abs() / 2**30 + 1e-12)
        kernel = _round_kernels(weight / scales[:, None, None, None]), scales, (0 * scales).char()
        inputs = *x, *kernel, *qparams, (bias / scales).round().int()
        return self.add_node("QLinearConv", *inputs, strides=conv.stride, pads=pads)

    def _get_qparams(self, node: fx.Node) -> tuple[float, int]:
        """Return the scale and zero point for a node's range, or for that of the ReLU after it."""
        while isinstance(self._get_module(user := next(iter(node.users))), nn.ReLU | nn.Identity):
            node = user
        low, high, _ = self.ranges[node.name]
        scale = max(high - low, 1e-6) / 255
        return scale, round(-low / scale)

    def _get_module(self, node: fx.Node) -> nn.Module | None:
        return self.modules[str(node.target)] if node.op == "call_module" else None


def _round_kernels(weight: Tensor) -> Tensor:
    """Round `weight` (C_out, C_in, h, w) to int8 so that each h x w kernel keeps its sum.

    Independent rounding would make the first layer's edge filters respond to flat colour.
    """
    if weight.shape[2:] == (1, 1):
        return weight.round().char()
    rounded = weight.floor().flatten(2)
    remainders = weight.flatten(2) - rounded
    rounds_up = torch.arange(remainders.shape[2]) < remainders.sum(2, keepdim=True).round()
    rounded.scatter_add_(2, remainders.argsort(2, descending=True), rounds_up.float())
    return rounded.view(weight.shape).char()
