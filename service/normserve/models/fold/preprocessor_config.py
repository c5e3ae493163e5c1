"""Reads the mean, std and rescale factor from transformers' preprocessor_config.json or timm's config.json.

Some of transformers' processors do things that their files do not record, such as reversing the channels. The tables
below hold those facts by the processor's family, which is its class name without "ImageProcessor". They describe
transformers 5.27, and tests/models/fold/test_preprocessor_config.py compares them with the installed version.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from normserve.errors import Invalid
from normserve.models.fold.options import FoldOptions
from normserve.pipeline.options import option

_DEFAULT_RESCALE = 1 / 255
"""Both libraries divide pixels by 255, and their files often do not say so."""

_FLIP = "do_flip_channel_order"
_DEFAULTS: dict[str, dict[str, Any]] = {
    "MobileViT": {_FLIP: True},
    "Tvp": {_FLIP: True},
    "UVDoc": {"do_normalize": False},
    "Vivit": {"offset": True, "rescale_factor": 1 / 127.5},
}
"""The defaults that a processor uses for keys that its file omits, where they differ from other processors' defaults.
"""
_HARD_CODED: dict[str, dict[str, Any]] = {
    "LayoutLMv2": {_FLIP: True, "do_rescale": False, "do_normalize": False},
    "MobileViT": {"do_normalize": False},
    "PPLCNet": {_FLIP: True},
    "PPOCRV5ServerDet": {_FLIP: True},
    "PPOCRV6SmallRec": {_FLIP: True},
    "UVDoc": {_FLIP: True},
}
"""The settings that a processor always uses, whatever its file says."""
_FLIP_BEFORE_NORMALIZING = ("PPOCRV6SmallRec",)
"""The processors whose mean and std are listed in the model's channel order.

The other processors that reverse the channels do so after normalizing, so they list these in the opposite order.
"""

_CLASS_KEYS = ("image_processor_type", "feature_extractor_type", "video_processor_type", "processor_class")
_NESTING_KEYS = ("pretrained_cfg", "image_processor")
_CLASS_SUFFIX = re.compile(r"((Image|Video)?Processor|FeatureExtractor)(Fast|Pil)?$")


@dataclass(frozen=True)
class Preprocessing:
    """The original model takes (raw · rescale − mean) / std. The mean and std are in the order of its channels."""

    mean: np.ndarray
    std: np.ndarray
    rescale: float
    wants_bgr: bool = False
    """Whether the image processor reverses the channels of an RGB image before it gives them to the model."""
    channels: int | None = None
    """The number of channels, if the file lists a value for each."""


class BadConfig(Exception):
    """A config that cannot be used. `remedy` is the option of fold that can supply what it lacks, if there is one."""

    def __init__(self, why: str, remedy: str | None = None) -> None:
        super().__init__(why)
        self.remedy = remedy


def preprocessing_of(options: FoldOptions) -> Preprocessing:
    """The preprocessing that the options describe. A number given as an option overrides the one in the file."""
    if options.preprocessor_config is None:
        return Preprocessing(
            np.array(options.input_mean or [0.0]), np.array(options.input_std or [1.0]), options.input_rescale or 1
        )
    try:
        return read_preprocessing(options.preprocessor_config, options)
    except BadConfig as error:
        advice = f"; give {option(error.remedy)}" if error.remedy else ""
        message = f"{option('preprocessor_config')}: {error}{advice}"
        raise Invalid.at("preprocessor_config", "invalid_value", message) from None


def looks_like_config(fields: dict[str, Any]) -> bool:
    """Whether a JSON object has a key that only these configs have."""
    return bool(fields.keys() & {*_CLASS_KEYS, *_NESTING_KEYS, "image_mean", "image_std", "do_rescale", "do_resize"})


def read_preprocessing(document: bytes, options: FoldOptions | None = None) -> Preprocessing:
    """The preprocessing that a config describes, with the numbers of `options` in place of its own."""
    saved, options = _read_settings(document), options or FoldOptions()
    keys = ("mean", "std") if "mean" in saved and "image_mean" not in saved else ("image_mean", "image_std")
    if not saved.keys() & {*keys, "do_rescale", "rescale_factor", "do_resize", "size"}:
        raise BadConfig("it is neither transformers' preprocessor_config.json for images nor timm's config.json")
    family = _CLASS_SUFFIX.sub("", next((str(saved[key]) for key in _CLASS_KEYS if saved.get(key)), ""))
    stated = {key: value for key, value in saved.items() if value is not None}
    config = _DEFAULTS.get(family, {}) | stated | _HARD_CODED.get(family, {})

    normalizes, rescales = _flag(config, "do_normalize", True), _flag(config, "do_rescale", True)
    wants_bgr = _flag(config, _FLIP, False) or _flag(config, "do_flip_channels", False)
    order = slice(None, None, -1 if wants_bgr and family not in _FLIP_BEFORE_NORMALIZING else 1)
    mean = np.array(options.input_mean or (_numbers(config, keys[0], "input_mean")[order] if normalizes else [0.0]))
    std = np.array(options.input_std or (_numbers(config, keys[1], "input_std")[order] if normalizes else [1.0]))
    if (std <= 0).any():
        raise BadConfig(f"{keys[1]} must be positive")
    rescale = options.input_rescale
    if rescale is None and rescales and "rescale_factor" in config:
        [rescale, *others] = _numbers(config, "rescale_factor", "input_rescale")
        if others or rescale <= 0:
            raise BadConfig("rescale_factor must be one positive number")
    elif rescale is None and rescales:
        if not options.input_mean and mean.max() > 1:
            raise BadConfig(f"{keys[0]} is above 1, but the file does not say how pixels are scaled", "input_rescale")
        rescale = _DEFAULT_RESCALE
    # EfficientNet's processor (rescale_offset) and ViViT's (offset) subtract 1 from the rescaled pixels.
    subtracts_one = _flag(config, "rescale_offset", False) or _flag(config, "offset", False)
    if rescales and subtracts_one and not options.input_mean:
        mean = mean + 1
    # With include_top, EfficientNet's processor divides by the std a second time.
    if _flag(config, "include_top", False) and not options.input_std:
        std = std * _numbers(config, keys[1], "input_std")[order]
    channels = next((len(config[key]) for key in keys if isinstance(config.get(key), list)), None)
    return Preprocessing(mean, std, rescale or 1, wants_bgr, channels)


def _read_settings(document: bytes) -> dict[str, Any]:
    """The image settings. timm's config.json and transformers' processor_config.json keep them in a nested object."""
    try:
        config = json.loads(document)
    except (ValueError, RecursionError) as error:
        raise BadConfig(f"it is not JSON ({error})") from None
    if not isinstance(config, dict):
        raise BadConfig("it is not a JSON object")
    nested = (config.get(key) for key in _NESTING_KEYS)
    return next((each for each in nested if isinstance(each, dict)), config)


def _flag(config: dict[str, Any], key: str, default: bool) -> bool:
    value = config.get(key, default)
    if value not in (True, False):
        raise BadConfig(f"{key} must be true or false")
    return bool(value)


def _numbers(config: dict[str, Any], key: str, field: str) -> list[float]:
    """The number or list under `key`. `field` is the option that can supply it if the file has none."""
    if key not in config:
        raise BadConfig(f"it has no {key}", field)
    values = config[key] if isinstance(config[key], list) else [config[key]]
    if not values or not all(type(value) in (int, float) and abs(value) < 1e300 for value in values):
        raise BadConfig(f"{key} must be a finite number, or a list of them")
    return [float(value) for value in values]
