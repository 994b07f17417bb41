import numpy as np
import pytest
from building import layer, model

from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.devices.reference import ReferenceDevice
from twinfer.runtime.diff.generate import generate
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import InputError, LimitError
from twinfer.runtime.graph import Extent

ANY = Extent()


def made(graph, given=None, shapes=None, seed=0):
    reference = ReferenceDevice().compile(graph)
    return generate(graph, given or {}, shapes or {}, seed, lambda inputs: reference.run(inputs).outputs)


def floats(values):
    return constant("c", values, DType.f32)


def encoder():
    ids, other = (parameter(name, DType.i64, (ANY, ANY)) for name in ("a", "b"))
    embedded = layer("Gather", floats(np.arange(11)), layer("Convert", ids, destination_type=DType.i32), 0)
    return model([ids, other], layer("Multiply", embedded, layer("Convert", other, destination_type=DType.f32)))


def test_ids_stay_in_their_table_and_a_mask_is_ones():
    ids, mask = made(encoder(), shapes={0: (4, 50)})
    assert (set(ids.flat), mask.shape, set(mask.flat)) == (set(range(11)), (4, 50), {1})


def test_a_given_input_sets_linked_sizes_and_the_seed_sets_values():
    assert made(encoder(), {0: np.zeros((3, 7), np.int64)})[1].shape == (3, 7)
    assert made(encoder())[0].tolist() == made(encoder())[0].tolist() != made(encoder(), seed=1)[0].tolist()


def convolved(x, stride):
    window = {"strides": (stride,), "dilations": (1,), "pads_begin": (1,), "pads_end": (1,)}
    return layer("Convolution", x, floats(np.ones((1, 1, 3))), **window)


def test_a_size_that_is_declared_free_but_is_not():
    x = parameter("x", DType.f32, (ANY, 1, ANY))
    assert made(model([x], layer("Add", convolved(x, 2), floats(np.ones(1500)))))[0].shape == (1, 1, 3000)


def test_feature_maps_stay_above_one_and_bounds_hold():
    x, y = parameter("x", DType.f32, (1, 1, ANY)), parameter("y", DType.f32, (Extent(40, 50), Extent(0, 3)))
    image, bounded = made(model([x, y], convolved(convolved(x, 8), 8), y))
    assert image.shape[2] > 128
    assert bounded.shape == (40, 3)


def test_values_span_a_quantisers_range():
    x = parameter("x", DType.f32, (999,))
    (values,) = made(model([x], layer("FakeQuantize", x, *map(floats, (0, 255, 0, 255)), levels=256)))
    assert 0 <= values.min() < 5 and 250 < values.max() <= 255


def test_integers_are_wide_unless_they_are_counts_or_sizes():
    x, bits, size = (parameter(name, DType.u64, (n,)) for name, n in (("x", 20), ("bits", 20), ("size", 2)))
    x, bits, size = made(
        model([x, bits, size], layer("BitwiseLeftShift", x, bits), layer("Broadcast", floats(1), size))
    )
    assert x.max() > 2**63 and 32 < bits.max() < 64 and size.max() < 5


def test_inputs_that_give_nan_are_drawn_again():
    x = parameter("x", DType.f32, (50,))
    assert made(model([x], layer("Log", x)))[0].min() > 0


def test_it_asks_for_shapes_when_none_fit_and_refuses_huge_ones():
    x = parameter("x", DType.f32, (ANY,))
    graph = model([x], layer("Reshape", x, [7, 1009], special_zero=False))
    with pytest.raises(InputError, match=r"generate\.shapes"):
        made(graph)
    with pytest.raises(LimitError):
        made(graph, shapes={0: (10**12,)})
