"""Preprocessor configs, compared with the image processors of transformers that save and read them.

Processors of the default backend need torchvision, and those whose names end in Pil need only Pillow.
"""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from normserve.models.fold import FoldOptions
from normserve.models.fold.preprocessor_config import preprocessing_of
from tests.models.fold.jobs import fold_file

MEAN, STD = [0.1, 0.3, 0.6], [0.2, 0.4, 0.7]
NUMBERS = {"image_mean": MEAN, "image_std": STD}
RGB = np.array([200, 90, 30], np.uint8)

# The processors that give their model BGR, by their folders in transformers, with the arguments to make them.
REVERSING = {
    "layoutlmv2": ("LayoutLMv2ImageProcessor", {"apply_ocr": False}),
    "mobilevit": ("MobileViTImageProcessor", {}),
    "pp_lcnet": ("PPLCNetImageProcessor", {}),
    "pp_ocrv5_server_det": ("PPOCRV5ServerDetImageProcessor", {}),
    "pp_ocrv6_small_rec": ("PPOCRV6SmallRecImageProcessor", {"do_pad": False}),
    "tvp": ("TvpImageProcessor", {"do_pad": False}),
    "uvdoc": ("UVDocImageProcessor", {}),
}
PROCESSORS = [
    *((name, arguments, True) for name, arguments in REVERSING.values()),
    ("LayoutLMv2ImageProcessorPil", {"apply_ocr": False}, True),
    ("MobileViTImageProcessorPil", {}, True),
    ("TvpImageProcessorPil", {"do_pad": False}, True),
    ("TvpImageProcessorPil", {"do_pad": False, "do_flip_channel_order": False}, False),
    ("PPOCRV5ServerRecImageProcessor", {"do_pad": False}, False),
    ("ViTImageProcessorPil", {}, False),
    ("EfficientNetImageProcessorPil", {}, False),
]


@pytest.mark.parametrize(
    ("config", "mean", "rescale", "wants_bgr"),
    [
        ({"image_processor_type": "PPLCNetImageProcessor"}, MEAN[::-1], 1 / 255, True),
        ({"image_processor_type": "PPOCRV5ServerDetImageProcessorFast"}, MEAN[::-1], 1 / 255, True),
        ({"image_processor_type": "PPLCNetImageProcessor", "do_flip_channel_order": False}, MEAN[::-1], 1 / 255, True),
        ({"image_processor_type": "PPOCRV6SmallRecImageProcessor"}, MEAN, 1 / 255, True),
        ({"image_processor_type": "PPOCRV5ServerRecImageProcessor"}, MEAN, 1 / 255, False),
        ({"image_processor_type": "UVDocImageProcessor"}, [0], 1 / 255, True),
        ({"image_processor_type": "UVDocImageProcessor", "do_normalize": True}, MEAN[::-1], 1 / 255, True),
        ({"feature_extractor_type": "LayoutLMv2FeatureExtractor"}, [0], 1, True),
        ({"feature_extractor_type": "MobileViTFeatureExtractor", "do_normalize": True}, [0], 1 / 255, True),
        ({"processor_class": "TvpProcessor"}, MEAN[::-1], 1 / 255, True),
        ({"video_processor_type": "VivitVideoProcessor"}, [each + 1 for each in MEAN], 1 / 127.5, False),
    ],
)
def test_the_processors_name_says_what_its_keys_do_not(config, mean, rescale, wants_bgr):
    found = preprocessing_of(FoldOptions(preprocessor_config=json.dumps(NUMBERS | config).encode()))
    assert (found.mean.tolist(), found.rescale, found.wants_bgr) == (mean, rescale, wants_bgr)


@pytest.mark.slow
@pytest.mark.parametrize("numbers", [{}, NUMBERS | {"do_normalize": True}], ids=["its own numbers", "other numbers"])
@pytest.mark.parametrize(("name", "arguments", "wants_bgr"), PROCESSORS, ids=[each[0] for each in PROCESSORS])
def test_the_baked_model_matches_the_real_processor(tmp_path, name, arguments, wants_bgr, numbers):
    pytest.importorskip("PIL" if name.endswith("Pil") else "torchvision")
    transformers, onnx = pytest.importorskip("transformers"), pytest.importorskip("onnx")
    models = pytest.importorskip("tests.models.onnx.models")
    processor = getattr(transformers, name)(**arguments, **numbers)
    processor.save_pretrained(tmp_path)
    # The image has one colour, so resizing and cropping change no pixel's value.
    pixels = np.asarray(processor(np.tile(RGB, (64, 64, 1)), return_tensors="pt")["pixel_values"], np.float32)
    centre = pixels[..., pixels.shape[-2] // 2, 32].reshape(1, 3, 1, 1)

    net = models.Net()
    original = net.model(net.conv(net.input(1, 3, 1, 1), 3, 4, (1, 1)))
    onnx.save(original, tmp_path / "in.onnx")
    [expected] = models.session(original).run(None, {"x1": centre})
    config = (tmp_path / "preprocessor_config.json").read_bytes()
    for reverse in (False, True):
        options = FoldOptions(preprocessor_config=config, input_dtype="uint8", reverse_channels=reverse, no_verify=True)
        report = fold_file(tmp_path / "in.onnx", tmp_path / "out.onnx", options)
        raw = RGB[::-1] if wants_bgr != reverse else RGB
        [actual] = models.session(onnx.load(tmp_path / "out.onnx")).run(None, {"x1": raw.reshape(1, 3, 1, 1).copy()})
        np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max())
        assert any("wants BGR" in warning for warning in report.warnings) == (wants_bgr and not reverse)


@pytest.mark.slow
def test_no_other_processor_of_transformers_reverses_the_channels():
    """When this fails after an upgrade, read the new processor and add it to preprocessor_config.py's tables."""
    folder = Path(pytest.importorskip("transformers").__file__).with_name("models")
    reversal = re.compile(r"bgr|flip_channel|\[2, 1, 0\]|\[(\.\.\.|:), ::-1|\[::-1, |\.flip\((1|-3)\)", re.IGNORECASE)
    sources = [*folder.glob("*/image_processing_*.py"), *folder.glob("*/video_processing_*.py")]
    assert {path.parent.name for path in sources if reversal.search(path.read_text("utf-8"))} == REVERSING.keys()
