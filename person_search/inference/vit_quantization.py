"""Dynamic int8 quantization of a ViT's blocks, which then run on ONNX Runtime.

The graph is written directly from the weights, which is fast enough to need no cache.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from person_search.inference.quantization import CONTRIB_DOMAIN, GraphBuilder
from person_search.models.weights import quantize_rows


class QuantizedViTBlocks(nn.Module):
    """Runs timm's standard transformer `blocks` with int8 linear layers."""

    def __init__(self, blocks: nn.Module) -> None:
        super().__init__()
        graph = _ViTGraph()
        tokens = "x"
        for block in blocks.children():
            tokens = graph.add_block(tokens, block)
        self.session = graph.create_session([tokens], rank=3, thread_count=1)

    def forward(self, tokens: Tensor) -> Tensor:
        """Map `tokens` (N, L, C) to (N, L, C), one image per thread at a time.

        Activations are quantized over the range of the whole input, so running a batch at once
        would make each embedding depend on the other crops, and would be no faster.
        """
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            outputs = pool.map(lambda x: self.session.run(None, {"x": x[None]}), tokens.numpy())
            return torch.from_numpy(np.concatenate([output for [output] in outputs]))


class _ViTGraph(GraphBuilder):
    def add_block(self, x: str, block: Any) -> str:
        attention, mlp = block.attn, block.mlp
        qkv = self._add_linear(self._add_layer_norm(x, block.norm1), attention.qkv)
        width = attention.qkv.out_features // 3
        query, key, value = (
            self.add_node("Slice", qkv, *torch.tensor([[start], [start + width], [2]]))
            for start in (0, width, 2 * width)
        )
        attended = self.add_node(
            "MultiHeadAttention",
            *(query, key, value),
            num_heads=attention.num_heads,
            scale=attention.scale,
            domain=CONTRIB_DOMAIN,
        )
        x = self.add_node("Add", x, self._add_linear(attended, attention.proj, block.ls1))
        hidden = self._add_linear(self._add_layer_norm(x, block.norm2), mlp.fc1)
        hidden = self.add_node("Gelu", hidden, domain=CONTRIB_DOMAIN)
        return self.add_node("Add", x, self._add_linear(hidden, mlp.fc2, block.ls2))

    def _add_layer_norm(self, x: str, norm: nn.LayerNorm) -> str:
        return self.add_node("LayerNormalization", x, norm.weight, norm.bias, epsilon=norm.eps)

    def _add_linear(self, x: str, linear: nn.Linear, layer_scale: nn.Module | None = None) -> str:
        """Add `linear`, with any `layer_scale` folded into its per-channel scales and its bias."""
        weight, scales = quantize_rows(linear.weight)
        bias = torch.zeros_like(scales) if linear.bias is None else linear.bias
        gamma = getattr(layer_scale, "gamma", 1)
        zero_points = torch.zeros_like(scales, dtype=torch.int8)
        inputs = x, weight.T.contiguous(), gamma * scales, zero_points, gamma * bias
        return self.add_node("DynamicQuantizeMatMul", *inputs, domain=CONTRIB_DOMAIN)
