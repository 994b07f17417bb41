"""Coverage-guided fuzzing of the IR reader and shape inference: `make fuzz-ir`.

An input is an XML file, a NUL byte and a bin. The seeds are the samples of every op. Most mutations are
made on the tree, since changed bytes seldom get past the XML parser. Any error but a refusal is a finding.
"""

import contextlib
import copy
import random
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import atheris

with atheris.instrument_imports(include=["twinfer"]):
    from twinfer.runtime.analysis.shape_inference import infer
    from twinfer.runtime.dtypes import DType
    from twinfer.runtime.errors import LimitError, ModelError
    from twinfer.runtime.ir.reader import read_model
    from twinfer.runtime.ir.writer import write_model
    from twinfer.runtime.ops.registry import definitions
    from twinfer.runtime.ops.samples import variants

    DEFINITIONS = definitions()

NUMBERS = ["0", "1", "-1", "2", "3", "-2", "7", "64", "100000", str(2**31), str(2**63 - 1), str(-(2**63))]
WORDS = [*NUMBERS, "", "?", "...", "2..", "0.5", "nan", "inf", "true", "false", "dynamic"]
KNOWN = {
    "type": [definition.type_name for definition in DEFINITIONS] + ["Const", "Result"],
    "version": [f"opset{number}" for number in range(1, 18)] + ["10", "extension"],
    "element_type": list(DType.__members__),
}
EXTRAS = [
    '<rt_info><Runtime_version value="2024.6"/></rt_info>',
    '<pre-process><channel id="0"><mean value="1"/></channel></pre-process>',
    '<pre-process mean-precision="FP32"><channel><mean offset="0" size="4"/></channel></pre-process>',
]


def write_seeds(corpus, xml):
    for definition in DEFINITIONS:
        for variant in {(v.version, v.number): v for v in reversed(variants(definition))}.values():
            write_model(variant.case(dynamic=variant.number % 2).graph, xml)
            (corpus / str(variant)).write_bytes(xml.read_bytes() + b"\0" + xml.with_suffix(".bin").read_bytes())


def changed_text(rng, name, text):
    if name in KNOWN:
        return rng.choice(KNOWN[name])
    items = text.split(",")
    place = rng.randrange(len(items))
    items[place : place + rng.choice([0, 1, 1, 1])] = rng.choice([[], [rng.choice(WORDS)], [rng.choice(NUMBERS)]])
    return ",".join(items)


def change_tree(rng, root):
    pairs = [(parent, child) for parent in root.iter() for child in parent] or [(root, root)]
    parent, child = rng.choice(pairs)
    kind = rng.randrange(16)
    if kind == 0 and child is not root:
        parent.remove(child)
    elif kind == 1:
        parent.append(copy.deepcopy(child))
    elif kind == 2:
        root.insert(0, ElementTree.fromstring(rng.choice(EXTRAS)))
    else:
        # Shapes and attributes are what reaches an op's own rules.
        element = child if kind < 6 else rng.choice(root.findall(".//data") or [child])
        for name, text in rng.sample(element.items(), min(len(element.attrib), 1)):
            element.set(name, changed_text(rng, name, text))


def change_weights(rng, weights):
    """Axes, sizes and pads are i64 constants."""
    place = 8 * rng.randrange(len(weights) // 8 + 1)
    return weights[:place] + int(rng.choice(NUMBERS)).to_bytes(8, "little", signed=True) + weights[place + 8 :]


def mutate(data, most, seed):
    rng = random.Random(seed)
    text, _, weights = data.partition(b"\0")
    if rng.random() < 0.2:
        return (text + b"\0" + change_weights(rng, weights))[:most]
    if rng.random() < 0.9:
        with contextlib.suppress(ElementTree.ParseError, LookupError, ValueError):
            root = ElementTree.fromstring(text)
            change_tree(rng, root)
            return (ElementTree.tostring(root) + b"\0" + weights)[:most]
    return atheris.Mutate(data, most)


def load(data, xml):
    text, _, weights = data.partition(b"\0")
    for path, content in ((xml, text), (xml.with_suffix(".bin"), weights)):
        path.unlink(missing_ok=True)  # an earlier graph may still be mapped from it
        path.write_bytes(content)
    try:
        infer(read_model(xml))
    except (ModelError, LimitError) as refusal:
        if isinstance(refusal.__context__, MemoryError):  # a limit should have been met before the memory ran out
            raise


def main():
    """The first argument is the corpus folder, or one input to repeat; the rest are libFuzzer's."""
    corpus = Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        xml = Path(folder, "model.xml")
        if not corpus.exists():
            corpus.mkdir(parents=True)
            write_seeds(corpus, xml)
        atheris.Setup(sys.argv, lambda data: load(data, xml), custom_mutator=mutate)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
