"""Reading, querying, rewriting and running ONNX models. Everything here needs the onnx extra."""
