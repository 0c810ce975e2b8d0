import pytest

from lightning_gradguard.common import names

MODEL = [f"{layer}.{kind}" for layer in ("blocks.1", "blocks.10", "head") for kind in ("weight", "bias")]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("_orig_mod.head.weight", "head.weight"),
        ("a._fsdp_wrapped_module._checkpoint_wrapped_module.weight", "a.weight"),
        ("_private._orig_model.weight", "_private._orig_model.weight"),
    ],
)
def test_only_wrapper_parts_are_removed(name, expected):
    assert names.clean(name) == expected


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("blocks", MODEL[:4]),
        ("blocks.1", MODEL[:2]),
        ("blocks.*", MODEL[:4]),
        ("*.bias", MODEL[1::2]),
        ("block", []),
        ("Head", []),
    ],
)
def test_a_pattern_covers_what_is_inside_the_modules_that_it_matches(pattern, expected):
    assert [name for name in MODEL if names.covers(pattern, name)] == expected


def test_a_name_with_brackets_covers_itself():
    assert names.covers("heads.[cls]", "heads.[cls].weight")


@pytest.mark.parametrize(
    ("subjects", "expected"),
    [
        (MODEL[:1], "`blocks.1.weight`"),
        (MODEL[:2], "2 parameters of `blocks.1`"),
        (MODEL[:4], "4 parameters of `blocks`"),
        (MODEL[:5], "5 parameters of `blocks` and `head.weight`"),
        (MODEL, "all 6 parameters"),
        (list("abcdef"), "`a`, `b`, `c` and 3 more"),
    ],
)
def test_parameters_are_grouped_by_the_largest_module_that_has_no_others(subjects, expected):
    assert names.describe(subjects, MODEL) == expected
