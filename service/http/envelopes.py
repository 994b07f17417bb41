"""An inference request's envelope: all of its JSON but the id and the tensors' elements.

A client sends the same one again and again, so each is checked once, and matched once with each model that gets it.
"""

import marshal
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import InputError
from twinfer.runtime.workers import SequenceStep
from twinfer.service.models.model import Model
from twinfer.service.schemas.inference import InferParameters, InferRequest
from twinfer.service.wire import documents, tensors

_KEPT = 512
_LARGEST_KEPT = 4096
_NO_REFERENCES = 2
"""The last version of marshal's format in which equal documents give equal bytes."""
_DEFAULTS = InferParameters()


class Form(NamedTuple):
    """An envelope, as one model reads it."""

    feeds: list[tensors.Feed]
    wanted: list[tensors.Wanted]
    has_strings: bool


class Envelope:
    def __init__(self, request: InferRequest) -> None:
        self.request, self.options = request, request.parameters or _DEFAULTS
        self.step = _step(self.options)
        self._forms: WeakKeyDictionary[Model, Form] = WeakKeyDictionary()

    def form(self, model: Model) -> Form:
        if (form := self._forms.get(model)) is None:
            wanted = tensors.wanted_outputs(self.request.outputs, model.signature, self.options.binary_data_output)
            feeds = [tensors.feed(tensor, model.signature) for tensor in self.request.inputs]
            has_strings = any(feed.datatype.element is DType.string for feed in feeds)
            form = self._forms[model] = Form(feeds, wanted, has_strings)
        return form


class Letter(NamedTuple):
    envelope: Envelope
    id: str | None
    data: list[Any]
    """For each input, or None where its bytes follow the JSON."""

    def inputs(self, model: Model, form: Form, payload: tensors.Payload) -> list[np.ndarray]:
        """Checked, and in the model's order."""
        if self is BARE:
            named = tensors.decode_bare(payload, model.signature)
        else:
            named = [feed.read(data, payload) for feed, data in zip(form.feeds, self.data, strict=True)]
        payload.finish()
        inputs = model.signature.arrange(named)
        if model.options.max_batch_size and len(sizes := set(map(len, inputs))) > 1:
            raise InputError(f"the inputs must share one batch size, but have {sorted(sizes)}")
        return inputs


def open_letter(text: memoryview) -> Letter:
    document = documents.load(text)
    identity = document.get("id")
    identity = document.pop("id") if isinstance(identity, str) and identity.isascii() else None
    listed = document.get("inputs")
    data = [x.pop("data", None) for x in listed if isinstance(x, dict)] if isinstance(listed, list) else []
    try:
        key = marshal.dumps(document, _NO_REFERENCES)
    except ValueError:  # nested too deeply, which the checks will say
        key = b""
    envelope = _remembered(key) if 0 < len(key) <= _LARGEST_KEPT else _checked(document)
    return Letter(envelope, envelope.request.id if identity is None else identity, data)


@lru_cache(_KEPT)
def _remembered(key: bytes) -> Envelope:
    return _checked(marshal.loads(key))


def _checked(document: dict[str, Any]) -> Envelope:
    return Envelope(documents.check(document, InferRequest))


def _step(options: InferParameters) -> SequenceStep | None:
    if options.sequence_id:
        return SequenceStep(options.sequence_id, options.sequence_start, options.sequence_end)
    if options.sequence_start or options.sequence_end:
        raise InputError("sequence_start and sequence_end need a sequence_id")
    return None


BARE = Letter(Envelope(InferRequest(inputs=[], parameters=InferParameters(binary_data_output=True))), None, [])
"""Stands for a request that has no JSON."""
