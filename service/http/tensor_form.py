"""A multipart form that holds a request in JSON, and tensors in the files that a caller has at hand."""

import json
import re
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from fastapi import Request
from pydantic import BaseModel
from starlette.formparsers import MultiPartException, MultiPartParser

from twinfer.runtime.analysis.signature import Signature
from twinfer.runtime.errors import InputError
from twinfer.service.http import bodies
from twinfer.service.wire import tensor_files

INPUT, EXPECTED = "input", "expected"

_REQUEST = "request"
_TENSOR_PART = re.compile(rf"({INPUT}|{EXPECTED})(?:\.([0-9]{{1,6}}))?")
_FILES = {
    INPUT: "A .npz, JSON or .npy. The part `input.N` is a .npy for the Nth input",
    EXPECTED: "The same, for outputs",
}


def takes_form(schema: type[BaseModel], example: dict[str, Any], *sides: str) -> dict[str, Any]:
    """Return the `openapi_extra` of a route that reads such a form, with files for these sides."""
    request = {"type": "string", "description": f"A {schema.__name__}, in JSON", "example": json.dumps(example)}
    files = {side: {"type": "string", "format": "binary", "description": _FILES[side]} for side in sides}
    form = {"type": "object", "properties": {_REQUEST: request, **files}}
    return {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": form}}}}


class TensorFile(NamedTuple):
    side: str
    position: int | None
    name: str
    content: bytes


@dataclass(frozen=True)
class TensorForm:
    request: bytes
    files: list[TensorFile]
    limit: int

    @staticmethod
    async def receive(request: Request, limit: int, *sides: str) -> "TensorForm":
        """Read a form that may have files for these sides."""
        usage = f"send multipart/form-data with the parts {', '.join(f'`{part}`' for part in (_REQUEST, *sides))}"
        if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
            raise InputError(usage)
        text, files = b"", []
        for part, filename, content in await _read_parts(request, limit):
            if part == _REQUEST:
                text = content
            elif not (match := _TENSOR_PART.fullmatch(part)) or match[1] not in sides:
                raise InputError(f"there is no part {part[:40]!r}: {usage}")
            elif filename or content:  # a field that was left blank has neither
                files.append(TensorFile(match[1], int(match[2]) if match[2] else None, filename[:200] or part, content))
        return TensorForm(text, files, limit)

    def read_tensors(self, side: str, signature: Signature) -> list[tuple[str, np.ndarray]]:
        """Return one side's tensors in the model's types. A refusal names the file."""
        is_input = side == INPUT
        specs, key = (signature.inputs, "inputs") if is_input else (signature.outputs, "outputs")
        tensors: list[tuple[str, np.ndarray]] = []
        for file in (file for file in self.files if file.side == side):
            try:
                named = tensor_files.read(file.content, specs, file.position, key, self.limit)
                tensors += signature.convert_inputs(named) if is_input else signature.convert_outputs(named)
                if is_input:
                    signature.given(tensors)
                elif len({signature.output_index(name) for name, _ in tensors}) < len(tensors):
                    raise InputError("it holds an output that has been given already")
            except InputError as error:
                raise InputError(f"{file.name}: {error}") from None
        return tensors


async def _read_parts(request: Request, limit: int) -> list[tuple[str, str, bytes]]:
    """Return each part's name, its file's name if it has one, and its content."""

    async def body() -> AsyncGenerator[bytes, None]:
        async for chunk in bodies.chunks(request, limit, "--max-body"):
            yield chunk

    try:
        form = await MultiPartParser(request.headers, body(), max_part_size=limit).parse()
    except (MultiPartException, ValueError) as error:
        raise InputError(f"the multipart form is malformed: {error}") from None
    try:
        return [
            (name, "", part.encode()) if isinstance(part, str) else (name, part.filename or "", await part.read())
            for name, part in form.multi_items()
        ]
    finally:
        await form.close()
