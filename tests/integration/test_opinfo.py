"""The inputs on which PyTorch tests its own scaled_dot_product_attention."""

import pytest
from target import HERE, output_of, start_python


def test_pytorchs_samples():
    """In a process of its own, since torch.testing._internal freezes PyTorch's global flags."""
    pytest.importorskip("expecttest", reason="torch.testing._internal needs expecttest")
    assert "samples passed" in output_of(start_python(HERE / "opinfo_samples.py"))
