"""Each op's samples, with one number or type in the file changed at a time, load or are refused.

This does in order what `make fuzz-ir` does by chance, so that a new op meets it at once.
"""

from xml.etree import ElementTree

import pytest
from ir_text import const, layer, net, parameter, read, result

from twinfer.runtime.analysis.shape_inference import infer
from twinfer.runtime.errors import LimitError, ModelError
from twinfer.runtime.ir.writer import write_model
from twinfer.runtime.ops.registry import definitions
from twinfer.runtime.ops.samples import variants

NUMBERS = (0, -1, -9, 2**31, 2**63 - 1)
TYPES = ("f32", "i64", "boolean", "string")


def other_texts(name, text):
    if name.endswith("type") and text.lower() in (*TYPES, "i32"):
        return TYPES
    first, *rest = text.split(",")
    return ["", ",".join(rest), f"{first},{text}", "nan", *(",".join([str(word), *rest]) for word in (*NUMBERS, "?"))]


def damaged(xml):
    root, weights = ElementTree.parse(xml).getroot(), xml.with_suffix(".bin").read_bytes()
    whole = ElementTree.tostring(root)
    for data in root.iter("data"):
        for name, text in data.items():
            for other in set(other_texts(name, text)) - {text} if name not in ("offset", "size") else ():
                data.set(name, other)
                yield ElementTree.tostring(root), weights
            data.set(name, text)
        if data.get("element_type") == "i64" and "offset" in data.attrib:
            start = int(data.get("offset"))
            for number in NUMBERS:
                yield whole, weights[:start] + number.to_bytes(8, "little", signed=True) + weights[start + 8 :]


def load(folder, text, weights):
    (folder / "model.bin").unlink(missing_ok=True)  # an earlier graph may still be mapped from it
    try:
        infer(read(folder, text, weights))
    except (ModelError, LimitError) as refusal:
        assert not isinstance(refusal.__context__, MemoryError), "a limit should have been met first"


@pytest.mark.sweep
@pytest.mark.parametrize("definition", [d for d in definitions() if d.samples], ids=lambda d: d.type_name)
def test_a_damaged_sample_loads_or_is_refused(definition, tmp_path):
    for variant in {v.number: v for v in reversed(variants(definition)) if v.number < 2}.values():
        write_model(variant.case().graph, tmp_path / "sample.xml")
        for text, weights in damaged(tmp_path / "sample.xml"):
            load(tmp_path, text, weights)


def test_a_shape_operand_declared_with_billions_of_values_is_not_listed(tmp_path):
    reshape = layer(2, "Reshape", 'special_zero="false"', inputs=2)
    graph = read(
        tmp_path, net([const(0), parameter(1, 2**40, "i64"), reshape, result(3)], {2: [0, 1], 3: [2]}), bytes(8)
    )
    assert infer(graph).declared(graph.outputs[0].value) is None
