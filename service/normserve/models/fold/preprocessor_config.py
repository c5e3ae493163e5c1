"""Reads the input normalization from transformers' preprocessor_config.json or timm's config.json."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from normserve.errors import Invalid
from normserve.models.fold.options import Options
from normserve.models.option_names import option

_PIXELS = 1 / 255
"""Both libraries apply it, and their files often leave it unsaid."""


@dataclass(frozen=True)
class Preprocessing:
    mean: np.ndarray
    std: np.ndarray
    rescale: float
    flips_channels: bool = False
    """Whether the library also hands the model BGR."""


def preprocessing_of(options: Options) -> Preprocessing:
    """Flags come before the file."""
    if options.preprocessor_config is None:
        return Preprocessing(
            np.array(options.input_mean or [0.0]), np.array(options.input_std or [1.0]), options.input_rescale or 1
        )
    config = _section(options.preprocessor_config)
    keys = ("mean", "std") if "mean" in config and "image_mean" not in config else ("image_mean", "image_std")
    # MobileViT's processor saves a mean that it does not use.
    processor = str(config.get("image_processor_type") or config.get("feature_extractor_type"))
    normalizes = _switch(config, "do_normalize", not processor.startswith("MobileViT"))
    rescales = _switch(config, "do_rescale", True)
    flips = _switch(config, "do_flip_channel_order", False) or _switch(config, "do_flip_channels", False)
    order = -1 if flips else 1  # the flip comes last, so the file's numbers are in the other order than the model's
    if not config.keys() & {*keys, "do_rescale", "rescale_factor", "do_resize", "size"}:
        raise _bad("it is neither transformers' preprocessor_config.json for images nor timm's config.json")

    mean = np.array(options.input_mean or (_numbers(config, keys[0], "input_mean")[::order] if normalizes else [0.0]))
    std = np.array(options.input_std or (_numbers(config, keys[1], "input_std")[::order] if normalizes else [1.0]))
    if (std <= 0).any():
        raise _bad(f"{keys[1]} must be positive")
    rescale = options.input_rescale
    if rescale is None and rescales and config.get("rescale_factor") is not None:
        [rescale, *others] = _numbers(config, "rescale_factor", "input_rescale")
        if others or rescale <= 0:
            raise _bad("rescale_factor must be one positive number")
    elif rescale is None and rescales:
        if not options.input_mean and mean.max() > 1:
            raise _bad(
                f"{keys[0]} is past 1, but it does not say how pixels are scaled; give {option('input_rescale')}"
            )
        rescale = _PIXELS
    # EfficientNet's and ViViT's processors take 1 from the rescaled pixels. The former divides by the deviation twice.
    offset = _switch(config, "rescale_offset", False) or _switch(config, "offset", processor.startswith("Vivit"))
    if rescales and offset and not options.input_mean:
        mean = mean + 1
    if _switch(config, "include_top", False) and not options.input_std:
        std = std * _numbers(config, keys[1], "input_std")
    return Preprocessing(mean, std, rescale or 1, flips)


def _bad(why: str) -> Invalid:
    return Invalid.at("preprocessor_config", "invalid_value", f"{option('preprocessor_config')}: {why}")


def _section(document: bytes) -> dict[str, Any]:
    try:
        config = json.loads(document)
    except (ValueError, RecursionError) as error:
        raise _bad(f"it is not JSON ({error})") from None
    if not isinstance(config, dict):
        raise _bad("it is not a JSON object")
    nested = (config.get(key) for key in ("pretrained_cfg", "image_processor"))
    return next((each for each in nested if isinstance(each, dict)), config)


def _switch(config: dict[str, Any], key: str, default: bool) -> bool:
    value = default if config.get(key) is None else config[key]
    if value not in (True, False):
        raise _bad(f"{key} must be true or false")
    return bool(value)


def _numbers(config: dict[str, Any], key: str, field: str) -> list[float]:
    if config.get(key) is None:
        raise _bad(f"it has no {key}; give {option(field)}")
    values = config[key] if isinstance(config[key], list) else [config[key]]
    if not values or not all(type(value) in (int, float) and abs(value) < 1e300 for value in values):
        raise _bad(f"{key} must be a finite number, or a list of them")
    return [float(value) for value in values]
