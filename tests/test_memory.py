"""What the guard holds does not grow with the run; benchmarks/memory.py shows the same for 50,000 steps."""

import re
import runpy
from pathlib import Path

BENCHMARK = Path(__file__).parents[1] / "benchmarks" / "memory.py"


def test_memory_is_the_same_after_four_times_the_steps(capsys):
    runpy.run_path(str(BENCHMARK))["main"]([1000, 4000])
    early, late = map(float, re.findall(r"([\d.]+) KiB", capsys.readouterr().out))
    assert 0 < late < 1.1 * early
