"""twinfer reads the type mixes and the omitted attributes that stock OpenVINO reads, and reads them alike.

Each test changes the file of a sample in one way after another, and asks OpenVINO what it makes of the result.
"""

import itertools
import zlib
from dataclasses import fields
from xml.etree import ElementTree

import numpy as np
import pytest
from openvino_process import OpenVinoProcess
from running import TOLERANCES, assert_agree, run

from twinfer.runtime.analysis.shape_inference import infer
from twinfer.runtime.boundary import Constant
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import InputError, ModelError
from twinfer.runtime.interpreter import HostTensor, run_reference
from twinfer.runtime.ir.reader import read_model
from twinfer.runtime.ir.writer import write_model
from twinfer.runtime.ops.registry import definitions, newest

TRIED_TYPES = (DType.f16, DType.bf16, DType.f32, DType.f64, DType.i32, DType.i64, DType.u8, DType.boolean)
ALWAYS = ("DetectionOutput", "FakeQuantize", "PRelu", "PSROIPooling")
"""Published FP16 files mix their operands' types in these."""
OTHER_TYPES = {
    "TensorIterator": "OpenVINO keeps the types that the body declares, and so disagrees with its own Loop",
    "BinaryConvolution": "OpenVINO takes the bytes of weights that are not u1 for packed bits",
}


def list_samples(definition, version):
    return [sample for sample in definition.samples if version in (sample.versions or definition.versions)]


def each_op(one_in):
    return pytest.mark.parametrize(
        ("definition", "version"),
        [
            pytest.param(
                definition,
                version,
                id=(name := f"{definition.type_name}-{version}"),
                marks=()
                if definition.type_name in ALWAYS or zlib.crc32(name.encode()) % one_in == 0
                else pytest.mark.sweep,
            )
            for definition in definitions()
            for version in definition.versions
            if list_samples(definition, version)
        ],
    )


@pytest.fixture(scope="module")
def openvino():
    process = OpenVinoProcess()
    yield process
    process.close()


class SampleFile:
    """A sample in its first type, as a file that can be written again with a change."""

    def __init__(self, definition, version, sample, folder):
        self.graph, self.inputs = sample.case(definition, version, (sample.types or definition.types)[0])
        self.node = self.graph.outputs[0].value.node
        self.xml = folder / "model.xml"
        write_model(self.graph, self.xml)
        self._text, self._weights = self.xml.read_bytes(), self.xml.with_suffix(".bin").read_bytes()
        self.attributes = self._find_data(ElementTree.fromstring(self._text), self.node)

    def write_attribute(self, name, text):
        """Write the file with other text for one attribute, or without it if the text is None."""
        net = ElementTree.fromstring(self._text)
        data = self._find_data(net, self.node)
        del data[name]
        data.update({} if text is None else {name: text})
        self._write(net, self._weights)

    def write_types(self, dtypes):
        """Write the file with operands of other types. Return its inputs, or None if a type cannot hold an index."""
        net, weights, inputs = ElementTree.fromstring(self._text), self._weights, []
        fed = iter(self.inputs)
        for value, dtype in zip(self.node.inputs, dtypes, strict=True):
            is_constant = isinstance(value.node.op, Constant)
            original = value.node.op.reference() if is_constant else next(fed)
            array = dtype.cast(original)
            if value.dtype.is_integer and dtype is not DType.boolean and not np.array_equal(array, original):
                return None
            inputs += [] if is_constant else [array]
            if dtype is not value.dtype:
                data = self._find_data(net, value.node)
                data["element_type"] = dtype.name
                if is_constant:
                    weights += bytes(-len(weights) % 8)
                    data.update(offset=str(len(weights)), size=str(array.nbytes))
                    weights += array.tobytes()
        self._write(net, weights)
        return inputs

    def list_type_mixes(self):
        """Return the operands' types with one of them changed, and with all the floats changed together."""
        own = [value.dtype for value in self.node.inputs]
        groups = [[n] for n, dtype in enumerate(own) if dtype is not DType.string]
        groups.append([n for n, dtype in enumerate(own) if dtype.is_float])
        mixes = (
            tuple(tried if n in group else dtype for n, dtype in enumerate(own))
            for group in groups
            for tried in TRIED_TYPES
            if tried is not DType.boolean or len(group) == 1  # sums of products of booleans are refused on purpose
        )
        return [mix for mix in dict.fromkeys(mixes) if mix != tuple(own)]

    def _find_data(self, net, node):
        data = net.find("layers")[self.graph.nodes.index(node)].find("data")
        return {} if data is None else data.attrib

    def _write(self, net, weights):
        self.xml.write_bytes(ElementTree.tostring(net))
        self.xml.with_suffix(".bin").unlink()  # a graph that was read earlier may still map it
        self.xml.with_suffix(".bin").write_bytes(weights)


def choose_fullest_sample(definition, version):
    return max(list_samples(definition, version), key=lambda sample: (len(sample.feeds), not sample.differs))


@each_op(8)
def test_a_type_mix_that_openvino_reads_has_the_same_result_types(definition, version, openvino, tmp_path):
    if definition.type_name in OTHER_TYPES:
        pytest.skip(OTHER_TYPES[definition.type_name])
    file = SampleFile(definition, version, choose_fullest_sample(definition, version), tmp_path)
    faults = []
    for mix in file.list_type_mixes():
        if file.write_types(mix) is None or (expected := openvino.read_types(file.xml)) is None:
            continue
        try:
            actual = [port.value.dtype.name for port in read_model(file.xml).outputs]
        except ModelError as error:
            actual = str(error)
        if actual != expected:
            faults.append(f"{mix} gives {expected} in OpenVINO, and here {actual}")
    assert not faults, "\n".join(faults)


def read_mixes(file):
    """Yield each type mix that twinfer reads and whose values suit the op, with its graph, inputs and outputs."""
    for mix in file.list_type_mixes():
        if len(set(mix)) == 1 and mix[0] in file.node.op.types:
            continue  # the samples themselves cover it
        try:
            if (inputs := file.write_types(mix)) is not None:
                graph = read_model(file.xml)
                infer(graph)
                yield mix, graph, inputs, run("REF", graph, inputs).outputs
        except (ModelError, InputError):
            continue


def is_converted(file, mix):
    return file.node.op.choose_operand_types(mix) != mix


@each_op(48)
@pytest.mark.parametrize("device", ["CPU", "GPU"])
def test_a_type_mix_gives_the_values_of_the_reference(definition, version, device, tmp_path):
    file = SampleFile(definition, version, choose_fullest_sample(definition, version), tmp_path)
    mixes = [found for found in read_mixes(file) if DType.bf16 not in found[0]]
    # A kernel is built for each, so take a spread: a float or an index for each operand, and fewer on the GPU.
    for mix, graph, inputs, expected in mixes[:: 3 if device == "CPU" else 7]:
        actual = run(device, graph, inputs).outputs
        assert_close(graph, actual, expected, mix, is_converted(file, mix))


@each_op(16)
def test_a_mix_of_floats_gives_the_values_of_openvino(definition, version, openvino, tmp_path):
    sample = choose_fullest_sample(definition, version)
    if sample.differs:
        pytest.skip(sample.differs)
    if sample.attributes.get("fill_mode") == "lowest":
        pytest.skip("OpenVINO computes in f32 here, whose lowest value is -inf in f16")
    file = SampleFile(definition, version, sample, tmp_path)
    own = [value.dtype for value in file.node.inputs]
    for mix, graph, inputs, expected in read_mixes(file):
        is_float_mix = all(a is b or (a.is_float and b is DType.f16) for a, b in zip(own, mix, strict=True))
        if is_float_mix and all(x.size for x in (*inputs, *expected)) and (actual := openvino.run(file.xml, inputs)):
            actual = [port.value.dtype.cast(array) for port, array in zip(graph.outputs, actual, strict=True)]
            assert_close(graph, actual, expected, mix, may_truncate=False)


@pytest.mark.parametrize("device", ["REF", "CPU"])
@pytest.mark.parametrize("type_name", ["Elu", "HSwish", "MVN", "PRelu"])
def test_integers_that_are_computed_as_floats_round_as_in_openvino(type_name, device, openvino, tmp_path):
    definition = newest(type_name)
    file = SampleFile(definition, definition.versions[-1], definition.samples[0], tmp_path)
    file.inputs = [np.abs(x * 3) - 2 for x in file.inputs]
    inputs = file.write_types([DType.i32, *(value.dtype for value in file.node.inputs[1:])])
    graph = read_model(file.xml)
    expected = openvino.run(file.xml, inputs)
    assert_agree(graph, run(device, graph, inputs).outputs, expected)
    operands = [HostTensor(inputs[0], DType.i32)]
    operands += [HostTensor(x.node.op.reference(), x.dtype) for x in file.node.inputs[1:]]
    assert_agree(graph, [y.array() for y in run_reference(file.node.op, operands)], expected)


def assert_close(graph, actual, expected, mix, may_truncate):
    """Allow the error of the narrowest float, and a step of one in an integer that was computed as a float."""
    tolerance = max(1e-4, *(TOLERANCES.get(dtype, 0) for dtype in mix))
    if may_truncate:
        actual = [
            np.where(abs(got.astype(float) - wanted) <= 1, wanted, got) if port.value.dtype.is_integer else got
            for port, got, wanted in zip(graph.outputs, actual, expected, strict=True)
        ]
    try:
        assert_agree(graph, actual, expected, tolerance)
    except AssertionError as error:
        raise AssertionError(f"with operands of the types {mix}: {error}") from None


def find_default(file, name, openvino):
    """Return the text that OpenVINO saves for an attribute, or None if it refuses the file or has no such attribute."""
    saved = openvino.resave(file.xml, file.xml.with_name("saved.xml"))
    layers = ElementTree.parse(saved).findall("layers/layer") if saved else []
    found = (layer.find("data") for layer in layers if layer.get("name") == file.node.name)
    return next((data.get(name) for data in found if data is not None), None)


def read_attribute(file, name):
    """Return an attribute's value in the file as it is now, and the outputs; or else the message that refuses it."""
    try:
        graph = read_model(file.xml)
        outputs = run("REF", graph, file.inputs).outputs
    except (ModelError, InputError) as error:
        return str(error)
    op = graph.outputs[0].value.node.op
    return next(
        getattr(op, field.name) for field in fields(op) if field.metadata.get("xml", field.name) == name
    ), outputs


def is_same_reading(actual, expected):
    if isinstance(actual, str) or isinstance(expected, str):
        return isinstance(actual, str) and isinstance(expected, str)
    (value, outputs), (wanted, wanted_outputs) = actual, expected
    if value is None or value == ():  # the op works this one out from its operands, so only its results can tell
        return len(outputs) == len(wanted_outputs) and all(map(is_same_array, outputs, wanted_outputs))
    return value == (pytest.approx(wanted, rel=1e-6) if np.asarray(wanted).dtype.kind == "f" else wanted)


def is_same_array(a, b):
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    return np.allclose(a, b, 1e-6, 0, equal_nan=True) if a.dtype.kind == "f" else np.array_equal(a, b)


@each_op(8)
def test_an_omitted_or_empty_attribute_has_the_default_of_openvino(definition, version, openvino, tmp_path):
    faults, answered = [], set()
    for sample in list_samples(definition, version)[:4] if len(fields(definition)) > 1 else []:
        file = SampleFile(definition, version, sample, tmp_path)
        for name, text in itertools.product(file.attributes, (None, "")):
            if (name, text, len(sample.feeds)) in answered:
                continue
            file.write_attribute(name, text)
            if (default := find_default(file, name, openvino)) is None:
                continue  # another sample may suit the default
            answered.add((name, text, len(sample.feeds)))
            actual = read_attribute(file, name)
            file.write_attribute(name, default)
            expected = read_attribute(file, name)
            # A default that OpenVINO reads but cannot run, such as no activations, may give way to a sensible one.
            is_void = (
                isinstance(expected, str) and not isinstance(actual, str) and not openvino.run(file.xml, file.inputs)
            )
            if not (is_void or is_same_reading(actual, expected)):
                found = actual if isinstance(actual, str) else f"here it is {actual[0]!r}"
                faults.append(f"{'omitted' if text is None else 'empty'} {name} is {default!r} in OpenVINO: {found}")
    assert not faults, "\n".join(faults)
