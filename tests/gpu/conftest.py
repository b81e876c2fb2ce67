"""Tests that need a CUDA device and no real data. `make test-gpu` runs them."""

import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def _disable_cuda():
    """Overrides the fixture that hides the GPU from all other tests."""


@pytest.fixture(autouse=True)
def device():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device; run make test-gpu")
    return "cuda"
