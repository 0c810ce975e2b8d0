"""Compares a backward with finite differences, on a float64 copy. Knows nothing of Trainers.

``api`` is the way in. ``capture`` takes a module's real arguments and ``shrinking`` cuts them down. An ``experiment``
evaluates the call again and again, each time on a fresh ``copying`` of it inside the ``sandbox``. ``differences``
compares, ``verdicts`` decides what a mismatch means, and ``parts`` and ``patterns`` say where and how it arises.
``functions`` takes the arguments of custom Functions, ``exhaustive`` runs torch's own check, and ``mixing`` asks
another question of such a copy: whether samples affect each other.
"""
