"""The language that ops are lowered in: tensors as functions of their index, with symbolic sizes."""
