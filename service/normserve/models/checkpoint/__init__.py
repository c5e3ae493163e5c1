"""Reading and writing safetensors checkpoints, which hold weights but no graph."""
