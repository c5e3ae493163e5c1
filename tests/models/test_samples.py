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
