import io
import zipfile

import pytest

from normserve.errors import UnsupportedMedia
from normserve.models.formats import format_of


def archive(*members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as file:
        for member in members:
            file.writestr(member, "")
    return content.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.h5", b"\x89HDF\r\n\x1a\n" + bytes(64), "Keras model.*onnx"),
        ("model.keras", archive("metadata.json", "config.json", "model.weights.h5"), "Keras model.*onnx"),
        ("model.tflite", b"\x1c\0\0\0TFL3" + bytes(64), "TFLite model.*tf2onnx"),
        ("model.onnx", b"\x08\0\0\0TFL3" + bytes(64), "TFLite model"),
        ("model.pt", archive("net/data.pkl", "net/code/__torch__.py", "net/constants.pkl"), "TorchScript.*onnx.export"),
        ("model.pt2", archive("net/archive_format", "net/models/model.json"), "torch.export program"),
        ("model.pth", archive("net/data.pkl"), "torch.save"),
        ("cut.pth", archive("net/data.pkl")[:30], "torch.save"),
        ("saved_model.pb", b"\x08\x01\x12\xff\x01", "SavedModel.*tf2onnx"),
        ("model.ort", b"\x14\0\0\0ORTM", r"\.ort format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_format_is_named_with_the_way_to_onnx(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UnsupportedMedia, match=message):
        format_of(tmp_path / name)
