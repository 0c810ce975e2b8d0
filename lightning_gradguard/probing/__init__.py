"""Compares a backward with finite differences, on a float64 copy. Knows nothing of Trainers.

``api`` is the way in. ``capture`` and ``functions`` take real arguments by ``watching``, and ``shrinking`` cuts them
down. An ``experiment`` evaluates the call again and again inside the ``sandbox``, each time on a fresh ``copying`` of
it, whose ``confinement`` lets it reach only what is ``allowed``. ``differences`` compares, ``verdicts`` decides what a
mismatch means, and ``parts`` and ``patterns`` say where and how it arises. ``exhaustive`` runs torch's own check, and
``mixing`` asks another question of such a copy: whether samples affect each other.
"""
