"""Fixtures that several test directories use."""

import io

import jax
import matplotlib.pyplot as plt
import pytest
from layers import LinenLayer, NnxLayer


@pytest.fixture
def x64():
    """Enables 64-bit dtypes for the duration of a test."""
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.fixture
def figures():
    """Renders and closes every matplotlib figure that a test created."""
    plt.switch_backend("agg")
    yield
    for figure_number in plt.get_fignums():
        plt.figure(figure_number).savefig(io.BytesIO())
    plt.close("all")


@pytest.fixture(params=[LinenLayer, NnxLayer], ids=["linen", "nnx"])
def make_layer(request):
    """Runs a test once with each BatchNorm wrapper class."""
    return request.param
