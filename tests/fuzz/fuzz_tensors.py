"""Coverage-guided fuzzing of the tensor codec: `make fuzz-tensors`.

An input is a request's JSON, a NUL byte and its binary tensors. Whatever is accepted must come back
the same through both encodings. That failing, or any error but a refusal, is a finding.
"""

import contextlib
import io
import json
import random
import re
import sys
from pathlib import Path

import atheris
import numpy as np
from PIL import Image

with atheris.instrument_imports(include=["twinfer.service.wire", "twinfer.runtime.packing", "twinfer.runtime.dtypes"]):
    from twinfer.runtime.analysis.signature import TensorSpec
    from twinfer.runtime.dtypes import DType
    from twinfer.runtime.errors import InputError
    from twinfer.runtime.graph import Extent
    from twinfer.service import documents
    from twinfer.service.datatypes import DATATYPES, SPELLINGS, datatype_named
    from twinfer.service.http import codec
    from twinfer.service.schemas.tensors import Tensor
    from twinfer.service.wire import binary_data, images, tensors

EDGES = [
    sign * 2**bits + step for bits in (0, 3, 7, 8, 16, 31, 53, 63, 64, 1024) for sign in (1, -1) for step in (0, -1)
]
WORDS = [*map(str, EDGES), *(f'"{word}"' for word in (*SPELLINGS, "NaN", "-Infinity", "\\ud800", ""))]
WORDS += ["NaN", "-Infinity", "null", "true", "[]", "[[]]", "[1,2]", "{}", "1e999", "1e19", "-0.0", "0.5", "1e-320"]
TOKEN = re.compile(rb'"[^"]*"(?!:)|[-+\w.]+(?=[],}])|\[[^][]*\]')
PICTURE = TensorSpec("x", DType.f32, (Extent(), Extent(1, 8), 4, 3))


def write_seeds(corpus):
    def write(name, tensor, payload=b""):
        (corpus / name).write_bytes(json.dumps({"inputs": [{"name": "x", **tensor}]}).encode() + b"\0" + payload)

    for datatype in DATATYPES:
        is_text, tensor = datatype.element is DType.string, {"datatype": datatype.name, "shape": [1, 2]}
        write(f"{datatype.name}-json", tensor | {"data": [["a" if is_text else [1, 0] if datatype.paired else 1] * 2]})
        payload = b"\1\0\0\0a" * 2 if is_text else bytes(binary_data.size_of(datatype, [1, 2]))
        write(f"{datatype.name}-binary", tensor | {"parameters": {"binary_data_size": len(payload)}}, payload)
    for form in ("PNG", "JPEG"):
        Image.new("RGB", (3, 2)).save(file := io.BytesIO(), form)
        write(form, {"datatype": "BYTES", "shape": [1]}, file.getvalue())


def mutate(data, most, seed):
    """Changed bytes seldom get past the JSON parser, so half of the mutations swap a whole value."""
    rng = random.Random(seed)
    if rng.random() < 0.5 and (found := list(TOKEN.finditer(data.partition(b"\0")[0]))):
        token = rng.choice(found)
        return (data[: token.start()] + rng.choice(WORDS).encode() + data[token.end() :])[:most]
    return atheris.Mutate(data, most)


def require_round_trip(array, datatype, binary):
    blobs = []
    sent = tensors.encode(tensors.BoundOutput("x", 0, datatype, binary, 0), array, blobs)
    try:
        again = tensors.decode(
            documents.parse(documents.dump(sent), Tensor), tensors.Payload(memoryview(b"".join(blobs)))
        )[1]
    except InputError as error:
        raise AssertionError("our own reply was refused") from error
    with np.errstate(invalid="ignore"):
        pair = (side.astype(np.float64) if datatype.element.is_float else side for side in (again, array))
        np.testing.assert_array_equal(*pair, strict=True)


def decode(data):
    text, _, rest = data.partition(b"\0")
    payload = tensors.Payload(memoryview(rest))
    with contextlib.suppress(InputError):
        parsed = codec.parse_request(memoryview(text))
        for tensor, values in zip(parsed.header.request.inputs, parsed.data, strict=True):
            dtype, array = tensors.decode(tensor.model_copy(update={"data": values}), payload)
            datatype = datatype_named(tensor.datatype)
            assert (array.dtype, array.shape) == (dtype.numpy, datatype.held_shape(tensor.shape))
            require_round_trip(array, datatype, binary=True)
            with contextlib.suppress(InputError):
                require_round_trip(array, datatype, binary=False)
            if dtype is DType.string:
                images.decode(array, PICTURE)
            tensors.encode(tensors.BoundOutput("x", 0, datatype, False, 2), array, [])


def main():
    """The first argument is the corpus folder, or one input to repeat; the rest are libFuzzer's."""
    if not (corpus := Path(sys.argv[1])).exists():
        corpus.mkdir(parents=True)
        write_seeds(corpus)
    atheris.Setup(sys.argv, decode, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
