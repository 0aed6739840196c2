"""DTensor and context parallelism, on two gloo ranks over loopback."""

import pytest
import torch
from target import HERE, output_of, start_python

pytestmark = pytest.mark.skipif(
    not (torch.distributed.is_available() and torch.distributed.is_gloo_available()),
    reason="needs torch.distributed with gloo",
)


@pytest.mark.parametrize("scenario", ["sharding", "context_parallelism"])
def test_two_ranks(scenario, tmp_path):
    script, store = HERE / "distributed_scenarios.py", tmp_path / "store"
    ranks = [
        start_python(script, scenario, rank, store, GLOO_SOCKET_IFNAME="lo") for rank in (0, 1)
    ]
    assert output_of(*ranks).count("passed") == 2


def test_importing_the_package_does_not_import_dtensor():
    program = "import sys, sdpa_ext; print('torch.distributed.tensor' in sys.modules)"
    assert output_of(start_python("-c", program)).split()[-1] == "False"
