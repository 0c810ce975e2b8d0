import json
import subprocess
import sys
from pathlib import Path

NEW, OLD, OURS = "lightning.pytorch", "pytorch_lightning", "lightning_gradguard"
FABRIC = {NEW: "lightning.fabric", OLD: "lightning_fabric"}
ORDERS = [(NEW, OURS), (OURS, OLD), (OLD, OURS, NEW)]


def test_in_any_order_of_imports_the_users_packages_take_our_callbacks_and_keep_their_log():
    command = [sys.executable, Path(__file__).with_name("import_orders.py"), *map(",".join, ORDERS)]
    errors = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "Traceback" not in errors, errors
    for order in ORDERS:
        theirs = [name for name in order if name != OURS]
        assert json.loads(Path(",".join(order) + ".json").read_text()) == {
            "findings": [[["stale-weights"], ["stale-weights"], [], []]] * len(theirs),
            "imported": sorted(theirs),
            "logger": f"{theirs[-1]}.utilities.rank_zero",
            "deprecation": f"{FABRIC[theirs[-1]]}.utilities.rank_zero",
        }
