"""What a model does with text, and how it is fed. Both are told from its inputs and outputs, never from its name."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from twinfer.runtime.analysis.signature import Signature, TensorSpec, shape_text
from twinfer.runtime.errors import ModelError
from twinfer.runtime.graph import Extent, Graph
from twinfer.runtime.ops.control.state import ReadValue
from twinfer.runtime.ops.elementwise.conversion import Convert
from twinfer.runtime.ops.reduction.reduce import ReduceMax, ReduceMin
from twinfer.runtime.traits import Trait

_ROLES = ("input_ids", "attention_mask", "position_ids", "token_type_ids", "beam_idx")
_STATEFUL_EXPORT = "export it with `--task text-generation-with-past`, and without `--disable-stateful`"


class TextTask(StrEnum):
    GENERATION = "generation"
    EMBEDDINGS = "embeddings"
    RERANK = "rerank"


@dataclass(frozen=True)
class TextPorts:
    task: TextTask
    inputs: dict[str, TensorSpec]
    """They are in the model's order, keyed by the names that exporters give them."""
    token_output: int | None
    """This is the position of the output that has a vector for each token: logits, or hidden states."""
    text_output: int | None
    """This is the position of the output that has a vector for each text: an embedding, or a score."""
    vocabulary_size: int | None = None
    output_count: int = 1

    @staticmethod
    def of(signature: Signature) -> TextPorts:
        """Recognise a text model, or raise a ModelError that says why it is none."""
        inputs = _match_inputs(signature)
        if (logits := _find_output(signature, "logits")) is None:
            tokens = _find_output(signature, "last_hidden_state", "token_embeddings")
            text = _find_output(signature, "sentence_embedding")
            if tokens is None and text is None:
                raise ModelError("it has no output called logits, last_hidden_state or sentence_embedding")
            return TextPorts(TextTask.EMBEDDINGS, inputs, tokens, text)
        shape = signature.outputs[logits].shape
        if signature.stateful and (shape is None or len(shape) == 3):
            size = shape[2] if shape and isinstance(shape[2], int) else None
            return TextPorts(TextTask.GENERATION, inputs, logits, None, size, len(signature.outputs))
        if shape and len(shape) == 2 and shape[1] == 1:
            return TextPorts(TextTask.RERANK, inputs, None, logits)
        if shape and len(shape) == 3:
            raise ModelError(f"it keeps no state between calls; to generate, {_STATEFUL_EXPORT}")
        raise ModelError(f"its logits have shape {shape_text(shape)}, where a reranker has one score for each text")

    def find_bounds(self, role: str, axis: int) -> Extent:
        """Return the sizes that one axis of an input may have."""
        shape = self.inputs[role].shape if role in self.inputs else None
        size = shape[axis] if shape else Extent()
        return size if isinstance(size, Extent) else Extent(size, size)

    def make_inputs(self, ids: np.ndarray, mask: np.ndarray, type_ids: np.ndarray | None = None) -> list[np.ndarray]:
        """Return the model's inputs for rows of new tokens. The mask also covers the tokens that the state holds."""
        values = {
            "input_ids": ids,
            "attention_mask": mask,
            "position_ids": np.broadcast_to(np.arange(mask.shape[1] - ids.shape[1], mask.shape[1]), ids.shape),
            "token_type_ids": np.zeros_like(ids) if type_ids is None else type_ids,
            "beam_idx": np.arange(len(ids)),
        }
        for role, spec in self.inputs.items():
            spec.check_shape(values[role].shape)
        return [np.array(values[role], spec.dtype.numpy, order="C") for role, spec in self.inputs.items()]


def needs_whole_prompt(graph: Graph) -> bool:
    """Tell whether a prompt in chunks would get another answer than it gets whole.

    A model with a variable of fixed size, as a KV cache never is, may take any call with several tokens for the start
    of the text. One that takes the largest of a call's positions chooses its rotary scaling by that.
    """
    positions = {port.value.node for port in graph.inputs if "position_ids" in (port.name, *port.aliases)}
    for node in graph.nodes if graph.sinks else ():
        shape = node.op.variable_shape if isinstance(node.op, ReadValue) else None
        if shape and sum(isinstance(size, Extent) for size in shape) < 2:
            return True
        if Trait.READS_SHAPE not in node.op.traits and any(value.node in positions for value in node.inputs):
            if isinstance(node.op, ReduceMax | ReduceMin):
                return True
            if not node.dtypes[0].is_float or isinstance(node.op, Convert):
                positions.add(node)
    return False


def _match_inputs(signature: Signature) -> dict[str, TensorSpec]:
    roles = [next((name for name in (spec.name, *spec.aliases) if name in _ROLES), "") for spec in signature.inputs]
    if "input_ids" not in roles:
        raise ModelError("it has no input called input_ids")
    for role, spec in zip(roles, signature.inputs, strict=True):
        if not role:
            advice = f"; {_STATEFUL_EXPORT}" if spec.name.startswith("past_key_values") else ""
            raise ModelError(f"its input {spec.name!r} is none of {', '.join(_ROLES)}{advice}")
        if spec.shape is not None and len(spec.shape) != (rank := 1 if role == "beam_idx" else 2):
            raise ModelError(f"its input {spec.name!r} has shape {shape_text(spec.shape)}, whose rank is not {rank}")
    return dict(zip(roles, signature.inputs, strict=True))


def _find_output(signature: Signature, *names: str) -> int | None:
    return next((n for n, spec in enumerate(signature.outputs) if {spec.name, *spec.aliases} & set(names)), None)
