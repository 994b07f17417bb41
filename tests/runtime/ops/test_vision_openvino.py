"""REF gives stock OpenVINO's results for the vision ops, on files that twinfer's writer had no part in.

An op's reference and its lowering share some geometry, so a diff of CPU against REF cannot see a fault in it. The
first tests hold each such helper to OpenVINO, and all of them are in the default run.
"""

import itertools

import numpy as np
import pytest
from ir_text import const, layer, net, parameter, read, result
from running import assert_agree, run
from stock_openvino import core

PADDINGS = [
    'auto_pad="explicit" pads_begin="2,0" pads_end="1,1"',
    *(f'auto_pad="{mode}" pads_begin="1,1" pads_end="1,1"' for mode in ("valid", "same_upper", "same_lower")),
]
WINDOW = 'strides="2,3" dilations="1,2"'
TRANSFORMS = ["half_pixel", "pytorch_half_pixel", "asymmetric", "tf_half_pixel_for_nn", "align_corners"]
SIZES = np.array([3, 4]), np.array([90, 160])
REGIONS = np.float32([[0, 3, 18, 120, 101], [0, 40, 9, 171, 150], [0, 70, 66, 75, 69]])


def noise(*shape, scale=1.0):
    return np.random.default_rng(shape).standard_normal(shape, np.float32) * np.float32(scale)


def scores(*shape):
    """Return values from 0 to 1, of which no two are equal even in f16."""
    size = np.prod(shape)
    return (np.random.default_rng(shape).permutation(size).reshape(shape) + 1).astype(np.float32) / 1024


def compare(folder, text, weights, inputs, tolerance=1e-4):
    graph = read(folder, text, weights or None)
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    theirs = core().compile_model(folder / "model.xml", "CPU", options)(inputs).to_tuple()
    ours = run("REF", graph, inputs).outputs
    assert all(output.any() for output in ours)
    expected = [port.value.dtype.cast(array) for port, array in zip(graph.outputs, theirs, strict=True)]
    assert_agree(graph, ours, expected, tolerance)


@pytest.fixture
def check(tmp_path):
    """Compare one layer. Its integer operands and its tuples are constants, and its other operands inputs."""

    def check_layer(kind, opset, data, *operands, outputs=1, version=11):
        layers, weights, inputs = [], b"", []
        for n, operand in enumerate(operands):
            array = np.float32(operand) if isinstance(operand, tuple) else operand
            dtype = f"{array.dtype.kind}{8 * array.itemsize}"
            shape = ",".join(map(str, array.shape))
            if array is operand and array.dtype.kind == "f":
                layers.append(parameter(n, shape, dtype))
                inputs.append(array)
            else:
                layers.append(const(n, dtype, shape, len(weights), array.nbytes))
                weights += array.tobytes()
        layers += [layer(20, kind, data, len(operands), outputs, opset=opset), result(21)]
        text = net(layers, {20: range(len(operands)), 21: [20]}, version)
        compare(tmp_path, text, weights, inputs, 2e-3 if "f16" in text else 1e-4)

    return check_layer


@pytest.mark.parametrize("padding", PADDINGS)
def test_a_convolution_is_padded_alike(check, padding):
    check("Convolution", "opset1", f"{WINDOW} {padding}", noise(1, 2, 8, 9), noise(3, 2, 3, 2))
    check("GroupConvolution", "opset1", f"{WINDOW} {padding}", noise(1, 4, 8, 9), noise(2, 3, 2, 3, 2))


@pytest.mark.parametrize("size", [[], [np.array([8, 10])]])
@pytest.mark.parametrize("padding", PADDINGS)
def test_a_transposed_convolution_is_cropped_alike(check, padding, size):
    data = f'strides="2,3" dilations="1,1" output_padding="0,1" {padding}'
    check("ConvolutionBackpropData", "opset1", data, noise(1, 2, 4, 4), noise(2, 3, 3, 3), *size)


@pytest.mark.parametrize("rounding", ["floor", "ceil"])
@pytest.mark.parametrize("padding", PADDINGS)
def test_a_pool_is_padded_and_rounded_alike(check, padding, rounding):
    data = f'kernel="3,4" strides="2,3" rounding_type="{rounding}" {padding}'
    check("MaxPool", "opset1", data, noise(1, 2, 8, 9))
    for excludes in ("true", "false"):
        check("AvgPool", "opset1", f'{data} exclude-pad="{excludes}"', noise(1, 2, 8, 9))


def test_patches_and_deformed_windows_lie_alike(check):
    for mode in ("valid", "same_upper", "same_lower"):
        data = f'sizes="3,2" strides="2,3" rates="1,2" auto_pad="{mode}"'
        check("ExtractImagePatches", "opset3", data, noise(1, 2, 8, 9))
    data = f"{WINDOW} {PADDINGS[0]}"
    check("Col2Im", "opset15", data, noise(1, 12, 15), np.array([8, 9]), np.array([3, 2]))
    data += ' group="1" deformable_group="1"'
    check("DeformableConvolution", "opset8", data, noise(1, 2, 8, 9), noise(1, 12, 5, 3), noise(3, 2, 3, 2))


@pytest.mark.parametrize(
    "data",
    [
        'min_size="16,30" max_size="38,60" aspect_ratio="2,3,0.5" flip="1" step="31" offset="0.4"',
        'min_size="70" max_size="90" aspect_ratio="2" min_max_aspect_ratios_order="0" clip="1" offset="0.1"',
        'min_size="0.2,0.3" aspect_ratio="2,0.5" scale_all_sizes="0" step="-1" offset="0.5" variance="0.2"',
        'min_size="0.2" aspect_ratio="2" scale_all_sizes="0" step="0.25" offset="0.5" variance="0.1,0.1,0.2,0.3"',
        'fixed_size="32,64" density="4,2" fixed_ratio="2" step="40" offset="0.5"',
        'fixed_size="20.5" density="2" aspect_ratio="2" step="40" offset="0.5"',
    ],
)
def test_prior_boxes_have_the_same_sizes_and_places(check, data):
    check("PriorBox", "opset8", data, *SIZES)


@pytest.mark.parametrize("steps", ["", 'step="16"', 'step="16" step_w="20"', 'step_w="20" step_h="30"'])
def test_clustered_priors_have_the_same_sizes_and_places(check, steps):
    check("PriorBoxClustered", "opset1", f'width="86,13" height="44,10" offset="0.3" clip="0" {steps}', *SIZES)


def test_a_prior_grid_has_the_same_steps(check):
    operands = noise(3, 4), noise(1, 1, 3, 5), noise(1, 1, 12, 22)
    check("ExperimentalDetectronPriorGridGenerator", "opset6", 'flatten="1" h="3" w="5"', *operands)


@pytest.mark.parametrize(("mode", "transform"), list(itertools.product(["nearest", "cubic"], TRANSFORMS)))
def test_a_resize_has_the_same_ratios_and_changes_the_same_axes(check, mode, transform):
    data = f'mode="{mode}" coordinate_transformation_mode="{transform}" pads_begin="0,0,1,0" pads_end="0,0,0,0"'
    for kind, target in [("scales", (1.125, 0.625)), ("scales", (1.75, 2.0)), ("sizes", np.array([7, 13]))]:
        operands = noise(1, 2, 6, 10), target, np.array([2, 3])
        check("Interpolate", "opset11", f'{data} shape_calculation_mode="{kind}"', *operands)


def test_a_resize_widens_its_filter_alike(check):
    sizes = 'shape_calculation_mode="sizes" pads_begin="0" pads_end="0"'
    volume = noise(1, 2, 7, 4, 9), np.array([3, 9, 4]), np.array([2, 3, 4])
    check("Interpolate", "opset11", f'mode="linear" antialias="true" {sizes}', *volume)
    for mode in ("bilinear_pillow", "bicubic_pillow"):
        image = noise(1, 2, 6, 10), np.array([11, 3]), np.array([2, 3])
        check("Interpolate", "opset11", f'mode="{mode}" cube_coeff="-0.5" {sizes}', *image)


def test_regions_are_divided_alike(check):
    bins = 'output_dim="2" group_size="3" spatial_bins_x="3" spatial_bins_y="2"'
    normalised = REGIONS / np.float32(180)
    check("PSROIPooling", "opset1", f'{bins} mode="bilinear" spatial_scale="1"', noise(1, 12, 9, 11), normalised)
    data = f'{bins} mode="bilinear_deformable" spatial_scale="0.0625" part_size="2" trans_std="0.1"'
    check("DeformablePSROIPooling", "opset1", data, noise(1, 18, 9, 11), REGIONS, noise(3, 2, 2, 2))
    data = 'pooled_h="2" pooled_w="3" sampling_ratio="0" spatial_scale="0.0625" mode="avg"'
    check("ROIAlign", "opset3", data, noise(1, 2, 9, 11), REGIONS[:, 1:].copy(), np.zeros(3, np.int32))


def half(array):
    return array.astype(np.float16)


def make_priors(count):
    corners = np.random.default_rng(0).uniform(0, 0.5, (count, 2))
    return np.float32([[np.hstack([corners, corners + 0.3]).ravel(), [0.1, 0.1, 0.2, 0.2] * count]])


RPN = 'base_size="16" feat_stride="16" min_size="4" nms_thresh="0.7" post_nms_topn="8" ratio="0.5,2.0" scale="1.0,2.0"'
RPN_INPUTS = half(scores(1, 8, 3, 4)), half(noise(1, 16, 3, 4, scale=0.3)), np.float32([48, 64, 1])
OLD_LAYERS = {
    "SSD's priors": (
        "PriorBox",
        "opset1",
        'aspect_ratio="2.0" clip="0" density="" fixed_ratio="" fixed_size="" flip="1" img_h="0" img_size="0" img_w="0" '
        'max_size="" min_size="60.0" offset="0.5" step="0.0" step_h="0.0" step_w="0.0" variance="0.1,0.1,0.2,0.2"',
        *SIZES,
    ),
    "SSD's detections": (
        "DetectionOutput",
        "opset1",
        'background_label_id="0" code_type="caffe.PriorBoxParameter.CENTER_SIZE" confidence_threshold="0.01" eta="1.0" '
        'input_height="1" input_width="1" interp_mode="" keep_top_k="20" nms_threshold="0.45" normalized="1" '
        'num_classes="3" pad_mode="caffe.ResizeParameter.CONSTANT" share_location="True" top_k="100" '
        'variance_encoded_in_target="0" visualize="False"',
        half(noise(1, 40)),
        half(scores(1, 30)),
        make_priors(10),
    ),
    "Caffe's pooling": (
        "AvgPool",
        "opset1",
        'exclude-pad="false" kernel="3,3" pads_begin="1,1" pads_end="1,1" pool_method="avg" rounding_type="ceil" '
        'strides="2,2"',
        noise(1, 2, 8, 9),
    ),
    "Caffe's proposals": ("Proposal", "opset1", f'{RPN} pre_nms_topn="6000" for_deformable="0"', *RPN_INPUTS),
    "TensorFlow's proposals": (
        "Proposal",
        "opset1",
        f'{RPN} pre_nms_topn="2147483647" framework="tensorflow" box_coordinate_scale="10.0" box_size_scale="5.0" '
        'clip_after_nms="1" clip_before_nms="0" normalize="1"',
        *RPN_INPUTS,
    ),
    "Faster R-CNN's pooling": (
        "ROIPooling",
        "opset1",
        'method="max" pooled_h="6" pooled_w="6" spatial_scale="0.0625"',
        noise(1, 2, 9, 11),
        REGIONS,
    ),
    "a pooling by output_size": (
        "ROIPooling",
        "opset2",
        'method="max" output_size="2,3" spatial_scale="0.0625"',
        noise(1, 2, 9, 11),
        REGIONS,
    ),
    "R-FCN's pooling": (
        "PSROIPooling",
        "opset1",
        'group_size="3" mode="average" output_dim="2" spatial_bins_x="1" spatial_bins_y="1" spatial_scale="0.0625"',
        half(noise(1, 18, 9, 11)),
        REGIONS,
    ),
    "Mask R-CNN's features": (
        "ExperimentalDetectronROIFeatureExtractor",
        "experimental",
        'distribute_rois_between_levels="1" image_id="0" output_size="3" preserve_rois_order="1" '
        'pyramid_scales="16,32,64" sampling_ratio="2"',
        REGIONS[:, 1:].copy(),
        noise(1, 2, 10, 12),
        noise(1, 2, 5, 6),
    ),
    "YOLOv2's regions": (
        "RegionYolo",
        "opset1",
        'anchors="1.3,1.7,3.2,4.0" axis="1" classes="3" coords="4" do_softmax="1" end_axis="3" mask="" num="2"',
        noise(1, 16, 3, 3),
    ),
    "YOLOv3's regions": (
        "RegionYolo",
        "opset1",
        'anchors="10,13,16,30,33,23" axis="1" classes="3" coords="4" do_softmax="0" end_axis="3" mask="1,2" num="3"',
        noise(1, 16, 3, 3),
    ),
    "YOLOv2's reorganisation": ("ReorgYolo", "opset1", 'stride="2"', noise(1, 8, 4, 6)),
    "a feature pyramid's resize": (
        "Interpolate",
        "opset1",
        'align_corners="0" antialias="0" axes="2,3" mode="nearest" pads_begin="0" pads_end="0"',
        noise(1, 2, 5, 7),
        np.array([9, 13]),
    ),
    "a text decoder's cell": (
        "GRUCell",
        "experimental",
        'hidden_size="4" linear_before_reset="1"',
        *(noise(*shape) for shape in [(1, 3), (1, 4), (12, 3), (12, 4), (16,)]),
    ),
    "a text decoder": (
        "CTCGreedyDecoder",
        "opset1",
        'ctc_merge_repeated="1"',
        half(noise(9, 1, 4)),
        np.ones((9, 1), np.float32),
    ),
}


@pytest.mark.parametrize("name", OLD_LAYERS)
def test_a_layer_as_model_optimizer_spelled_it_gives_the_same_result(check, name):
    check(*OLD_LAYERS[name], version=10)


@pytest.mark.parametrize("pad_value", [-1, 0, 1])
def test_a_binary_convolution_of_a_quantised_input_gives_the_same_result(tmp_path, pad_value):
    data = f'strides="1,1" dilations="1,1" {PADDINGS[0]} mode="xnor-popcount" pad_value="{pad_value}"'
    layers = [
        parameter(0, "1,8,5,5"),
        const(1, "f32", "1,1,1,1", 0, 4),
        const(2, "f32", "1,1,1,1", 4, 4),
        const(3, "u1", "8,8,3,3", 8, 72),
        layer(4, "FakeQuantize", 'levels="2"', 5),
        layer(5, "BinaryConvolution", data, 2),
        result(6),
    ]
    weights = np.float32([0, 1]).tobytes() + np.random.default_rng(0).bytes(72)
    compare(tmp_path, net(layers, {4: [0, 1, 1, 1, 2], 5: [4, 3], 6: [5]}, 10), weights, [noise(1, 8, 5, 5)])
