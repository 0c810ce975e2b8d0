"""Finds out whether one sample's output depends on another's input. Knows nothing of Trainers.

``outermost`` takes the calls that a step makes. ``trials`` turns a call into two that differ in one sample, ``search``
compares their outputs, and ``blame`` finds the operation that lets the difference spread.
"""
