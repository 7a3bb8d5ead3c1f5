"""A configuration's hashes equal those of release 3.0.0, regardless of names in psim's code."""

import json

from helpers import ROOT, full, resolve_options

from perceptron_sim.execution.provenance import build_metadata

# Release 3.0.0 computed these for the test cases and for random combinations of options.
STORED_HASHES = (ROOT / "tests/data/identities/hashes.json").read_text()


@full
def test_hashes_equal_those_of_release_3():
    cases = json.loads(STORED_HASHES.replace("ROOT/", f"{ROOT}/"))
    assert len(cases) == 300
    for case in cases:
        attributes = build_metadata(resolve_options(**case["options"]))
        for name in ("model_hash", "rule_hash"):
            assert attributes[name] == case[name], case["options"]
