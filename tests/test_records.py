import copy
import pickle
from dataclasses import FrozenInstanceError, field, replace

import pytest

from lightning_gradguard.common.records import record


@record
class Point:
    x: int
    tags: tuple = field(default_factory=tuple)


@record
class Other:
    x: int
    tags: tuple = ()


def test_records_are_equal_by_class_and_fields():
    assert len({Point(1), Point(1, ()), Point(2), Point(1, ("a",)), Other(1)}) == 4


def test_a_record_is_frozen_and_can_be_copied():
    point = Point(1, ("a",))
    with pytest.raises(FrozenInstanceError):
        point.x = 2
    assert pickle.loads(pickle.dumps(point)) == copy.deepcopy(point) == replace(Point(1), tags=("a",)) == point
    assert repr(point) == "Point(x=1, tags=('a',))"
