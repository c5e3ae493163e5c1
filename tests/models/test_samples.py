import pickle

import numpy as np
import pytest
from safetensors.numpy import save

from normserve.errors import Invalid, Malformed, TooLarge
from normserve.models import samples
from normserve.models.samples import InputType, read_samples

INPUTS = {"pixels": InputType(np.dtype("f4"), ("N", 3)), "ids": InputType(np.dtype("i4"), (None,))}
GOOD = {"pixels": np.arange(6, dtype="f4").reshape(2, 3), "ids": np.arange(4, dtype="i4")}


def read(tmp_path, arrays, inputs=INPUTS, save=lambda file, arrays: np.savez(file, **arrays)):
    with (tmp_path / "sample").open("wb") as file:
        save(file, arrays)
    return read_samples([tmp_path / "sample"], inputs)[0].arrays


@pytest.mark.parametrize(
    "save",
    [
        lambda file, arrays: np.savez(file, **arrays),
        lambda file, arrays: np.savez_compressed(file, **arrays),
        lambda file, arrays: file.write(save(arrays)),
    ],
)
@pytest.mark.parametrize("pixels", ["f4", "f8", "f2", "i8"])
def test_inputs_come_by_name_in_the_dtypes_of_the_model(tmp_path, save, pixels):
    arrays = read(tmp_path, {"pixels": GOOD["pixels"].astype(pixels), "ids": GOOD["ids"].astype("i8")}, save=save)
    for name, expected in GOOD.items():
        np.testing.assert_array_equal(arrays[name], expected, strict=True)


def test_a_model_with_one_input_takes_an_npy_file_in_any_memory_order(tmp_path):
    inputs = {"pixels": INPUTS["pixels"], "gain": InputType(np.dtype("f4"), (), optional=True)}
    [array] = read(tmp_path, np.asfortranarray(GOOD["pixels"], ">f4"), inputs, np.save).values()
    np.testing.assert_array_equal(array, GOOD["pixels"], strict=True)
    with pytest.raises(Invalid, match="without a name"):
        read(tmp_path, GOOD["pixels"], INPUTS, np.save)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pixels": np.ones((2, 4), "f4")}, r"gives float32 \[2, 4\]; the model wants 'pixels' as float32 \[N, 3\]"),
        ({"pixels": np.ones(3, "f4")}, r"gives float32 \[3\]"),
        ({"pixels": np.ones((2, 3), "u1")}, "gives uint8"),
        ({"pixels": np.full((2, 3), np.nan)}, "NaN"),
        ({"pixels": np.full((2, 3), 1e300)}, "too large for float32"),
        ({"ids": np.array([0.5])}, r"wants 'ids' as int32 \[\?\]"),
        ({"ids": np.array([2**40])}, "gives int64"),
        ({"ids": np.array(["a"])}, "gives <U1"),
        ({"ids": None}, "lacks 'ids'"),
        ({"mask": np.ones(2)}, "'mask', which is not an input"),
    ],
)
def test_a_sample_that_does_not_fit_is_told_what_the_model_wants(tmp_path, change, message):
    with pytest.raises(Invalid, match=message):
        read(tmp_path, {name: array for name, array in (GOOD | change).items() if array is not None})


def test_a_damaged_or_foreign_file_is_refused(tmp_path):
    read(tmp_path, GOOD)
    whole = (tmp_path / "sample").read_bytes()
    for content in (b"", b"\x89PNG", pickle.dumps(GOOD), whole[:200], save(GOOD)[:-1], b"\x93NUMPY\x01\0\4\0{'a\n"):
        with pytest.raises(Malformed, match="the sample 'sample'"):
            read(tmp_path, content, save=lambda file, content: file.write(content))
    with pytest.raises(Malformed, match="pickled objects"):
        read(tmp_path, GOOD | {"ids": np.array([{}])})


def test_the_limit_counts_inflated_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "MAX_SAMPLE_BYTES", 10_000)
    with pytest.raises(TooLarge):
        read(tmp_path, {"ids": np.zeros(10_000)}, save=lambda file, arrays: np.savez_compressed(file, **arrays))


INT = np.dtype("i8")
DECODER = {
    "input_ids": InputType(INT, ("batch", "tokens")),
    "attention_mask": InputType(INT, ("batch", "total")),
    "position_ids": InputType(INT, ("batch", "tokens")),
    "token_type_ids": InputType(np.dtype("i4"), ("batch", "tokens")),
    "past_key_values.0.key": InputType(np.dtype("f2"), ("batch", 3, "past", 8)),
    "past_1": InputType(np.dtype("f4"), (2, None, 3, None, 8)),
    "use_cache_branch": InputType(np.dtype(bool), (1,)),
}
IDS = np.array([[0, 5, 6], [7, 8, 9]])


def test_token_ids_alone_are_enough_for_a_decoder(tmp_path):
    arrays = read(tmp_path, {"input_ids": IDS}, DECODER)
    expected = {
        "input_ids": IDS,
        "attention_mask": np.ones((2, 3), "i8"),
        "position_ids": np.array([[0, 1, 2], [0, 1, 2]]),
        "token_type_ids": np.zeros((2, 3), "i4"),
        "past_key_values.0.key": np.zeros((2, 3, 0, 8), "f2"),
        "past_1": np.zeros((2, 2, 3, 0, 8), "f4"),
        "use_cache_branch": np.array([False]),
    }
    assert arrays.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(arrays[name], array, strict=True)
    filled = samples.filled_inputs([tmp_path / "sample"], DECODER)
    assert filled.keys() == DECODER.keys() - {"input_ids"}
    assert "an empty KV cache for past_key_values.0.key and 1 more" in samples.describe_filled(filled)


def test_positions_skip_the_padding_and_follow_a_given_cache(tmp_path):
    padded = read(tmp_path, {"input_ids": IDS, "attention_mask": np.array([[0, 1, 1], [1, 1, 1]])}, DECODER)
    assert padded["position_ids"].tolist() == [[0, 0, 1], [0, 1, 2]]
    cached = {"input_ids": IDS, "attention_mask": np.ones((2, 7), int), "past_1": np.ones((2, 2, 3, 4, 8))}
    inputs = {name: DECODER[name] for name in (*cached, "position_ids")}
    assert read(tmp_path, cached, inputs)["position_ids"].tolist() == [[4, 5, 6]] * 2


@pytest.mark.parametrize(
    ("given", "changed", "lacks"),
    [
        ({"attention_mask": np.ones((2, 7), int)}, {}, "past_key_values.0.key"),
        ({"past_1": np.ones((2, 2, 3, 4, 8))}, {}, "attention_mask"),
        ({}, {"past_1": InputType(np.dtype("f4"), (2, 3, 128, 8))}, "past_1"),
        ({}, {"past_1": InputType(np.dtype("f4"), ("batch", "heads", "past", 8))}, "past_1"),
        ({}, {"attention_mask": InputType(np.dtype("f4"), ("batch", 1, "tokens", "total"))}, "attention_mask"),
    ],
)
def test_an_input_is_not_filled_in_where_that_would_be_a_guess(tmp_path, given, changed, lacks):
    with pytest.raises(Invalid, match=f"lacks '{lacks}'"):
        read(tmp_path, {"input_ids": IDS} | given, DECODER | changed)


def test_a_tokenizers_extra_outputs_are_dropped_only_if_they_mean_nothing(tmp_path):
    inputs = {"input_ids": DECODER["input_ids"]}
    assert read(tmp_path, {"input_ids": IDS, "token_type_ids": IDS * 0}, inputs).keys() == {"input_ids"}
    with pytest.raises(Invalid, match="'attention_mask', which is not an input"):
        read(tmp_path, {"input_ids": IDS, "attention_mask": IDS > 0}, inputs)
