import json
from pathlib import Path

import pytest

NEW, OLD, OURS = "lightning.pytorch", "pytorch_lightning", "lightning_gradguard"
FABRIC = {NEW: "lightning.fabric", OLD: "lightning_fabric"}
ORDERS = [(NEW, OURS), (OURS, OLD), (OLD, OURS, NEW)]


@pytest.mark.parametrize("order", ORDERS, ids=",".join)
def test_in_any_order_of_imports_the_users_packages_take_our_callbacks_and_keep_their_log(order, run_script):
    process = run_script(Path(__file__).with_name("import_orders.py"), *order)
    assert (process.returncode, "Traceback" in process.stderr) == (0, False), process.stderr
    theirs = [name for name in order if name != OURS]
    assert json.loads(Path("outcome.json").read_text()) == {
        "findings": [[["stale-weights"], ["stale-weights"], [], []]] * len(theirs),
        "imported": sorted(theirs),
        "logger": f"{theirs[-1]}.utilities.rank_zero",
        "deprecation": f"{FABRIC[theirs[-1]]}.utilities.rank_zero",
    }
