"""An inference request's header, which is all of the request but its id and its tensors' elements.

A client sends the same header again and again, so each is checked once, and bound once to each model that gets it.
"""

import marshal
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import InputError
from twinfer.runtime.workers import SequenceStep
from twinfer.service import documents
from twinfer.service.dataplane.inference import CallOptions
from twinfer.service.models.model import Model
from twinfer.service.schemas.inference import InferParameters, InferRequest
from twinfer.service.wire import tensors

_CACHED_HEADERS = 512
_LARGEST_CACHED = 4096
_NO_REFERENCES = 2
"""This is the last version of marshal's format in which equal documents give equal bytes."""
_DEFAULTS = InferParameters()


class Binding(NamedTuple):
    """A binding holds a header's tensors, each matched with an input or an output of one model."""

    inputs: list[tensors.BoundInput]
    outputs: list[tensors.BoundOutput]
    has_strings: bool
    layout: tensors.RawLayout | None


class RequestHeader:
    def __init__(self, request: InferRequest) -> None:
        self.request = request
        self._parameters = given = request.parameters or _DEFAULTS
        self.options = CallOptions(given.device, _read_step(given), given.priority, given.timeout)
        self._bindings: WeakKeyDictionary[Model, Binding] = WeakKeyDictionary()

    def bind(self, model: Model) -> Binding:
        """Match the tensors' names and types with the model's, or raise InputError."""
        if (binding := self._bindings.get(model)) is None:
            outputs = tensors.bind_outputs(self.request.outputs, model.signature, self._parameters.binary_data_output)
            inputs = [tensors.bind_input(tensor, model.signature) for tensor in self.request.inputs]
            has_strings = any(bound.datatype.element is DType.string for bound in inputs)
            binding = self._bindings[model] = Binding(inputs, outputs, has_strings, tensors.RawLayout.of(inputs))
        return binding


def check_header(document: dict[str, Any]) -> RequestHeader:
    """Check a document that has the form of an InferRequest. An equal document gets the same header back."""
    try:
        key = marshal.dumps(document, _NO_REFERENCES)
    except ValueError:  # nested too deeply, which the checks will say
        key = b""
    return _check_marshalled(key) if 0 < len(key) <= _LARGEST_CACHED else _check(document)


@lru_cache(_CACHED_HEADERS)
def _check_marshalled(key: bytes) -> RequestHeader:
    return _check(marshal.loads(key))


def _check(document: dict[str, Any]) -> RequestHeader:
    return RequestHeader(documents.check(document, InferRequest))


def _read_step(parameters: InferParameters) -> SequenceStep | None:
    if parameters.sequence_id:
        return SequenceStep(parameters.sequence_id, parameters.sequence_start, parameters.sequence_end)
    if parameters.sequence_start or parameters.sequence_end:
        raise InputError("sequence_start and sequence_end need a sequence_id")
    return None
