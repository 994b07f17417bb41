"""Image and detection ops give the values that their definitions imply, on inputs small enough to work out."""

import functools
import math

import numpy as np
import pytest
from running import assert_agree, device, run

from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import TwinferError
from twinfer.runtime.ops.detection.boxes import compute_rotated_iou
from twinfer.runtime.ops.registry import versions_of
from twinfer.runtime.ops.samples import Sample, fixed, given, normal
from twinfer.runtime.traits import Trait

RAMP = [[[[1, 2, 3, 4]]]]
APART = [[0, 0, 9, 9], [20, 20, 21, 21]]


def case(type_name, *feeds, version=None, dtype=DType.f32, dynamic=False, **attributes):
    version = version or max(versions_of(type_name))
    sample = Sample(*(given(feed) if isinstance(feed, list) else feed for feed in feeds), **attributes)
    return sample.case(versions_of(type_name)[version], version, dtype, dynamic)


def check(example, *expected):
    for name in ("REF", "CPU"):
        for actual, wanted in zip(run(name, *example).outputs, expected, strict=True):
            np.testing.assert_allclose(actual.ravel(), np.ravel(wanted), rtol=1e-5, atol=1e-6, err_msg=name)


def resized(x, target, **attributes):
    is_scale = isinstance(target, float)
    return case(
        "Interpolate",
        x,
        fixed([target], DType.f32 if is_scale else DType.i64),
        shape_calculation_mode="scales" if is_scale else "sizes",
        **attributes,
    )


@pytest.mark.parametrize(("pad_value", "expected"), [(0.0, [5, -6, 5]), (1.0, [6, -6, 4]), (-1.0, [4, -6, 6])])
def test_binary_convolution_starts_at_the_lowest_bit_and_pads_with_the_sign(pad_value, expected):
    weights = fixed([[[[0, 1, 0, 1, 0, 1, 0, 1]]]], DType.u1)  # so the first weight is +1, and the last -1
    pads = {"pads_begin": (0, 1), "pads_end": (0, 1), "pad_value": pad_value}
    example = case("BinaryConvolution", [[[[0, 1, 0, 1, 0, 1, 1, 1]]]], weights, **pads)
    check(example, expected)


def test_stated_pads_hold_beside_an_output_shape():
    example = case("ConvolutionBackpropData", [[[1, 10]]], [[[1, 2, 3]]], fixed([2]), pads_begin=(2,), pads_end=(0,))
    check(example, [23, 30])


@pytest.mark.parametrize("version", [1, 8])
def test_a_deformed_tap_reads_0_before_the_input_and_the_edge_just_after_it(version):
    offsets = [[[[0, 0, 0, 0]], [[-0.5, -2, np.nan, 0.5]]]]
    check(case("DeformableConvolution", RAMP, offsets, [[[[1]]]], version=version), [0, 0, 0, 4])


def test_max_pool_prefers_nan_and_then_the_first():
    example = case("MaxPool", [[[5, 5, 1, np.nan]]], kernel=(2,), strides=(2,), pads_begin=(2,))
    check(example, [np.finfo(np.float32).min, 5, np.nan], [0, 0, 3])


def test_max_pool_selects_only_if_every_window_meets_the_input():
    pool = functools.partial(versions_of("MaxPool")[14], strides=(2,), rounding_type="ceil")
    assert Trait.SELECTS in pool(kernel=(3,), pads_end=(1,)).traits
    assert pool(kernel=(2,), pads_end=(1,)).traits == Trait.EXACT


def test_an_integer_mean_is_exact_and_rounds_to_even():
    big = 2**60
    example = case("AvgPool", [[[big, big + 2, 2, 3, 3, 4, -2, -3]]], kernel=(2,), strides=(2,), dtype=DType.i64)
    for name in ("REF", "CPU"):
        assert run(name, *example).outputs[0].ravel().tolist() == [big + 1, 2, 4, -2]


def test_a_scale_means_the_fraction_that_it_was_rounded_from():
    options = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    check(resized(list(range(10)), 0.6, **options), [0, 1, 3, 5, 6, 8])
    check(resized(list(range(6)), 0.333333, **options), [0, 3])


@pytest.mark.parametrize("transform", ["half_pixel", "asymmetric", "tf_half_pixel_for_nn"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "linear_onnx", "cubic", "bicubic_pillow"])
def test_an_axis_that_keeps_its_length_is_not_resampled(mode, transform):
    options = {"mode": mode, "coordinate_transformation_mode": transform, "nearest_mode": "ceil"}
    check(resized([0, 1, 4, 9], 1.2, **options), [0, 1, 4, 9])
    check(resized([0, 1, 4, 9], 4, **options), [0, 1, 4, 9])


def test_one_scale_keeps_a_short_axis_and_resamples_a_long_one():
    options = {"mode": "linear", "coordinate_transformation_mode": "asymmetric", "dynamic": True}
    graph, _ = resized(normal(4), 1.25, **options)
    for model in (device("REF").compile(graph), device("CPU").compile(graph)):
        for length, expected in [(3, [0, 1, 2]), (4, [0, 0.8, 1.6, 2.4, 3]), (2, [0, 1])]:
            np.testing.assert_allclose(model.run([np.arange(length, dtype=np.float32)]).outputs[0], expected, 1e-6)


def test_antialiasing_widens_the_triangle():
    check(resized([0, 7, 14, 35], 2, mode="linear", antialias=True), [5, 22])  # weights 3, 3, 1 and 1, 3, 3


def test_area_weighs_pixels_by_their_share():
    check(case("Interpolate", [3, 6, 12], fixed([2]), version=1, axes=(0,), mode="area"), [4, 10])


def test_rgb_becomes_the_studio_levels_of_bt601():
    red, white_and_black = [[[[255, 0, 0]] * 2] * 2], [[[[255] * 3] * 2, [[0] * 3] * 2]]
    check(case("RGBtoNV12", red, dtype=DType.u8), [82, 82, 82, 82, 90, 240])
    check(case("BGRtoNV12", red, dtype=DType.u8, single_plane=False), [41] * 4, [240, 110])
    check(case("RGBtoNV12", white_and_black, dtype=DType.u8), [235, 235, 16, 16, 128, 128])


def test_roi_align_gives_zeros_for_nonsense():
    rois, batches = [[0, 0, 2, 1], [0, 0, 2, 1], [np.nan, 0, 2, 1]], given([0, 1, 0], DType.i64)
    options = {"pooled_h": 1, "pooled_w": 1, "sampling_ratio": 0, "spatial_scale": 1.0, "mode": "max"}
    check(case("ROIAlign", RAMP, rois, batches, **options), [2.5, 0, 0])


def test_extracted_regions_keep_their_order():
    rois = [[0, 0, 200, 200], [0, 0, 0, 0], [0, 0, 50, 50]]
    options = {"output_size": 1, "sampling_ratio": 1, "pyramid_scales": (128, 256)}
    example = case("ExperimentalDetectronROIFeatureExtractor", rois, [[[[3]]]], [[[[7]]]], **options)
    check(example, [7, 0, 3], rois)


def test_a_small_prior_grid_is_packed_first():
    example = case("ExperimentalDetectronPriorGridGenerator", [[-1, -1, 1, 1]], RAMP, normal(1, 1, 2, 8), w=2)
    check(example, [[1, 0, 3, 2], [5, 0, 7, 2], [0] * 4, [0] * 4])


def test_early_suppression_pads_and_drops_a_score_at_the_threshold():
    limits = fixed(3), given(0.5), given(0.25)
    example = case("NonMaxSuppression", [[APART[0], *APART]], [[[0.5, 0.75, 0.25]]], *limits, version=4)
    check(example, [[0, 0, 1], [-1, -1, -1], [-1, -1, -1]])


def test_soft_suppression_heeds_the_iou_threshold_only_in_version_5():
    operands = [[[0, 0, 1, 2], [0, 0, 1, 1]]], [[[1, 0.8]]], fixed(2), given(0.25), given(0), given(0.125)
    check(case("NonMaxSuppression", *operands, version=5), [0, 0, 0], [0, 0, 1], [1])
    check(case("NonMaxSuppression", *operands), [[0, 0, 0], [0, 0, 1]], [[0, 0, 1], [0, 0, 0.8 / math.e]], [2])


def test_matrix_suppression_sorts_by_class_only_across_the_batch():
    sort = functools.partial(case, "MatrixNms", [APART], [[[0.25, 0], [0, 0.5]]], sort_result_type="classid")
    rows = [[0, 0.25, *APART[0]], [1, 0.5, *APART[1]]]
    check(sort(sort_result_across_batch=True), rows, [0, 1], [2])
    check(sort(), rows[::-1], [1, 0], [2])


def test_rotated_overlaps():
    others = [[0, 0, 2, 2, math.pi / 4], [0, 0, 2, 2, math.pi / 2], [1, 1, 2, 2, 0], [0, 0, 8, 8, 1], [5, 0, 2, 2, 1]]
    with np.errstate(all="ignore"):
        overlaps = compute_rotated_iou(np.array([0.0, 0, 2, 2, 0]), np.array(others))
    np.testing.assert_allclose(overlaps, [math.sqrt(0.5), 1, 1 / 7, 1 / 16, 0])


def test_small_proposals_come_last_with_a_score_of_0():
    limits = {"min_size": 3.0, "nms_threshold": 0.5, "pre_nms_count": 2, "post_nms_count": 2}
    operands = [50, 50, 1], APART, [[[0, 0]]] * 4, [[[0.25, 0.5]]]
    example = case("ExperimentalDetectronGenerateProposalsSingleImage", *operands, **limits)
    check(example, APART, [0.25, 0])


def test_a_small_region_proposal_comes_last_with_a_score_of_0():
    anchors = {"base_size": 4, "feat_stride": 4, "ratio": (1.0,), "scale": (1.0, 4.0), "clip_before_nms": False}
    limits = {"pre_nms_topn": 9, "post_nms_topn": 3, "nms_thresh": 0.5, "min_size": 8}
    scores, deltas = given(np.reshape([0, 0, 0.75, 0.5], (1, 4, 1, 1))), given(np.zeros((1, 8, 1, 1)))
    example = case("Proposal", scores, deltas, [50, 50, 1], **anchors, **limits)
    check(example, [[0, -6, -6, 10, 10], [0, 0, 0, 4, 4], [-1, 0, 0, 0, 0]], [0.5, 0, 0])


def test_of_equal_detections_the_earlier_prior_stays():
    options = {"keep_top_k": (1,), "nms_threshold": 0.5, "normalized": True, "variance_encoded_in_target": True}
    example = case("DetectionOutput", [[0] * 8], [[0, 0, 0.5, 0, 0.5, 0]], [[APART[0] + APART[1]]], **options)
    check(example, [0, 2, 0.5, *APART[0]])


@pytest.mark.parametrize(("eta", "count"), [(1.0, 2), (0.5, 1)])
def test_eta_lowers_the_threshold_for_proposals(eta, count):
    anchors, limits = [[0, 0, 10, 10], [0, 0, 10, 6]], {"pre_nms_count": 2, "post_nms_count": 2, "min_size": 0.0}
    operands = [[50, 50, 1]], [[[box] for box in anchors]], [[[[0, 0]]] * 4], [[[[0.5, 0.25]]]]
    example = case("GenerateProposals", *operands, nms_threshold=0.8, nms_eta=eta, **limits)
    check(example, anchors[:count], [0.5, 0.25][:count], [count])


def test_detections_drop_the_background_and_may_leave_the_image():
    limits = {"score_threshold": 0.0, "nms_threshold": 0.5, "post_nms_count": 1, "max_detections_per_image": 2}
    coding = {"num_classes": 2, "max_delta_log_wh": 1.0, "deltas_weights": (1.0,) * 4}
    operands = APART[:1], [[0] * 8], [[0.75, 0.25]], [[6, 8, 1]]
    example = case("ExperimentalDetectronDetectionOutput", *operands, **limits, **coding)
    check(example, [APART[0], [0] * 4], [1, 0], [0.25, 0])


@pytest.mark.parametrize(
    ("type_name", "operands", "attributes"),
    [
        ("Convolution", [normal(4, 2, 3).const()], {"strides": (2,), "auto_pad": "same_upper"}),
        ("ConvolutionBackpropData", [normal(2, 4, 3).const()], {"strides": (2,)}),
        ("AvgPool", [], {"kernel": (3,), "strides": (2,), "rounding_type": "ceil_torch"}),
        ("AdaptiveMaxPool", [fixed([3])], {}),
        ("Interpolate", [fixed([5]), fixed([2])], {"mode": "nearest", "shape_calculation_mode": "sizes"}),
        ("Interpolate", [fixed([1.5], None), fixed([2])], {"mode": "cubic", "shape_calculation_mode": "scales"}),
    ],
)
def test_one_executable_serves_every_length(type_name, operands, attributes):
    graph, _ = case(type_name, normal(1, 2, 9), *operands, dynamic=True, **attributes)
    executable = device("CPU").compile(graph)
    for length in (9, 40, 6, 23):
        inputs = [np.random.default_rng(length).standard_normal((1, 2, length), np.float32)]
        assert_agree(graph, executable.run(inputs).outputs, run("REF", graph, inputs).outputs)


@pytest.mark.parametrize(
    ("type_name", "operands", "attributes", "message"),
    [
        ("Convolution", [RAMP, normal(1, 2, 1, 1)], {}, "channels"),
        ("Convolution", [RAMP, normal(1, 1, 2, 2)], {}, "window spans 2"),
        ("MaxPool", [RAMP], {"kernel": (1, 1), "strides": (0, 1)}, "strides must be"),
        ("Interpolate", [[1, 2], [np.nan]], {"mode": "linear", "shape_calculation_mode": "scales"}, "finite"),
        ("BinaryConvolution", [RAMP, fixed([[[[0, 1, 0]]]], DType.u1)], {}, "whole bytes"),
        ("NV12toRGB", [normal(1, 3, 3, 1)], {}, "even"),
        ("MulticlassNms", [[APART], [[1, 1]], given([3], DType.i64)], {}, "roisnum"),
    ],
)
def test_refusals_name_the_cause(type_name, operands, attributes, message):
    with pytest.raises(TwinferError, match=message):
        run("REF", *case(type_name, *operands, **attributes))
