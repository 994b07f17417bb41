"""ResNet-50 and BERT-base with seeded weights: as PyTorch modules, and as graphs like OpenVINO's exports."""

from __future__ import annotations

import itertools
from typing import Any

import torch
import transformers as hf

from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Extent, Graph, Node, Port, Value
from twinfer.runtime.ops.registry import newest

_numbers = itertools.count()


def _layer(type_name: str, *inputs: Any, **attributes: Any) -> Value:
    """Torch tensors become f32 constants, and numbers become i64 ones."""
    name = f"{type_name}_{next(_numbers)}"

    def value(given: Any) -> Value:
        if isinstance(given, torch.Tensor):
            return constant(f"{name}.weight", given.detach().numpy().copy(), DType.f32)
        return given if isinstance(given, Value) else constant(f"{name}.setting", given)

    return Value(Node(name, newest(type_name)(**attributes), tuple(map(value, inputs))))


def _graph(inputs: list[Value], output: Value) -> Graph:
    return Graph(tuple(Port(value.node.name, value) for value in inputs), (Port("output", output),))


def _linear(x: Value, linear: torch.nn.Linear) -> Value:
    return _layer("Add", _layer("MatMul", x, linear.weight, transpose_b=True), linear.bias)


def _randomise_biases(model: torch.nn.Module) -> None:
    """They start as zeros, which would hide a kernel that dropped them."""
    for name, values in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(values, std=0.1)


class ResNet(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000))
        _randomise_biases(self)
        for block in self._blocks():  # or the sum of the blocks would overflow f16
            torch.nn.init.constant_(block.layer[-1].normalization.weight, 0.25)

    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        return self.model(pixel_values.to(self.model.dtype)).logits

    def graph(self) -> Graph:
        image = parameter("pixel_values", DType.f32, (Extent(), 3, Extent(), Extent()))
        x = _layer("Relu", self._convolved(image, self.model.resnet.embedder.embedder))
        x = _layer("MaxPool", x, kernel=(3, 3), strides=(2, 2), dilations=(1, 1), pads_begin=(1, 1), pads_end=(1, 1))
        for block in self._blocks():
            y = x
            for part in block.layer[:-1]:
                y = _layer("Relu", self._convolved(y, part))
            y = self._convolved(y, block.layer[-1])
            shortcut = x if isinstance(block.shortcut, torch.nn.Identity) else self._convolved(x, block.shortcut)
            x = _layer("Relu", _layer("Add", y, shortcut))
        pooled = _layer("Reshape", _layer("ReduceMean", x, [2, 3], keep_dims=True), [0, -1], special_zero=True)
        return _graph([image], _linear(pooled, self.model.classifier[-1]))

    def _blocks(self) -> list[Any]:
        return [block for stage in self.model.resnet.encoder.stages for block in stage.layers]

    @staticmethod
    def _convolved(x: Value, part: Any) -> Value:
        folded = torch.nn.utils.fuse_conv_bn_eval(part.convolution, part.normalization)
        pads = {"pads_begin": folded.padding, "pads_end": folded.padding}
        y = _layer("Convolution", x, folded.weight, strides=folded.stride, dilations=(1, 1), **pads)
        return _layer("Add", y, folded.bias.reshape(1, -1, 1, 1))


class Bert(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = hf.BertModel(hf.BertConfig(attn_implementation="sdpa"), add_pooling_layer=False)
        _randomise_biases(self)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        # Given a 2-D mask, transformers asks on the host whether it is all ones, which a CUDA graph cannot do.
        return self.model(input_ids, attention_mask[:, None, None, :].bool()).last_hidden_state.float()

    def graph(self) -> Graph:
        ids, mask = (parameter(name, DType.i64, (Extent(), Extent())) for name in ("input_ids", "attention_mask"))
        tables = self.model.embeddings
        length = _layer("Gather", _layer("ShapeOf", ids), [1], 0)
        positions = _layer("Slice", tables.position_ids.tolist(), [0], length, [1], [1])
        x = _layer(
            "Add", _layer("Gather", tables.word_embeddings.weight, ids, 0), tables.token_type_embeddings.weight[0]
        )
        x = _layer("Add", x, _layer("Gather", tables.position_embeddings.weight, positions, 0))
        x = self._normed(x, tables.LayerNorm)
        keys = _layer("Unsqueeze", _layer("Convert", mask, destination_type=DType.boolean), [1, 2])
        for block in self.model.encoder.layer:
            x = self._joined(x, self._attended(x, block.attention.self, keys), block.attention.output)
            x = self._joined(x, _layer("Gelu", _linear(x, block.intermediate.dense)), block.output)
        return _graph([ids, mask], x)

    @staticmethod
    def _attended(x: Value, attention: Any, mask: Value) -> Value:
        def heads(linear: torch.nn.Linear) -> Value:
            split = _layer("Reshape", _linear(x, linear), [0, 0, -1, attention.attention_head_size], special_zero=True)
            return _layer("Transpose", split, [0, 2, 1, 3])

        operands = map(heads, (attention.query, attention.key, attention.value))
        mixed = _layer("ScaledDotProductAttention", *operands, mask, torch.tensor(attention.attention_head_size**-0.5))
        return _layer("Reshape", _layer("Transpose", mixed, [0, 2, 1, 3]), [0, 0, -1], special_zero=True)

    def _joined(self, x: Value, branch: Value, output: Any) -> Value:
        return self._normed(_layer("Add", _linear(branch, output.dense), x), output.LayerNorm)

    @staticmethod
    def _normed(x: Value, norm: torch.nn.LayerNorm) -> Value:
        centred = _layer("MVN", x, [-1], eps=norm.eps, normalize_variance=True, eps_mode="inside_sqrt")
        return _layer("Add", _layer("Multiply", centred, norm.weight), norm.bias)
