"""The GradGuard tab in TensorBoard, and the format of its data. Imports neither torch nor Lightning."""
