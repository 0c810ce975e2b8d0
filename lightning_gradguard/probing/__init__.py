"""Compares a backward with finite differences, on a float64 copy. Knows nothing of Trainers.

``api`` is the way in. ``capture`` takes a module's real arguments and ``shrinking`` cuts them down. An ``experiment``
evaluates the call again and again, each time on a fresh ``copying`` of it inside the ``sandbox``. ``differences``
compares, ``verdicts`` decides what a mismatch means, and ``parts`` and ``patterns`` say where and how it arises.
"""
