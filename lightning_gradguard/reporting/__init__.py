"""Findings and measurements out to the terminal, TensorBoard and other loggers."""
