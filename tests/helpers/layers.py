"""BatchNorm layers as pure functions, so that one test covers Linen and NNX."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from numpy.testing import assert_allclose

import emaopt


class LinenLayer:
    """Wraps emaopt's Linen BatchNorm, or Flax's if `use_flax` is true."""

    emaopt_class, flax_class = emaopt.linen.BatchNorm, nn.BatchNorm

    def __init__(self, features=1, *, use_flax=False, **arguments):
        layer_class = self.flax_class if use_flax else self.emaopt_class
        self.module = layer_class(**arguments)
        self.features = features

    def apply(self, x, stats, params, train, **arguments):
        variables = {"params": params, "batch_stats": stats}
        y, new_variables = self.module.apply(
            variables, x, not train, mutable=["batch_stats"], **arguments
        )
        return y, new_variables["batch_stats"]

    def __call__(self, x, stats=None, params=None, *, train=True, **arguments):
        """Returns `(y, new_stats)`. `stats` and `params` default to initial values."""
        zeros, ones = jnp.zeros(self.features), jnp.ones(self.features)
        stats = stats or {"mean": zeros, "var": ones}
        params = params or {"scale": ones, "bias": zeros}
        return self.apply(jnp.asarray(x), stats, params, train, **arguments)


class NnxLayer(LinenLayer):
    """Wraps emaopt's NNX BatchNorm, or Flax's if `use_flax` is true."""

    emaopt_class, flax_class = emaopt.nnx.BatchNorm, nnx.BatchNorm

    def __init__(self, features=1, *, use_flax=False, **arguments):
        layer_class = self.flax_class if use_flax else self.emaopt_class
        self.make_module = functools.partial(layer_class, features, **arguments)
        self.features = features

    def apply(self, x, stats, params, train, **arguments):
        layer = self.make_module(rngs=nnx.Rngs(0))
        nnx.update(layer, stats | params)
        y = layer(x, not train, **arguments)
        return y, {"mean": layer.mean[...], "var": layer.var[...]}


def make_column(*values):
    """Returns `values` as a batch with one feature."""
    return jnp.array(values, float)[:, None]


def make_stats(mean, var, dtype=jnp.float32):
    """Returns the running statistics of a layer with one feature."""
    return {"mean": jnp.array([mean], dtype), "var": jnp.array([var], dtype)}


def sample_normal(seed, *shape):
    return jax.random.normal(jax.random.key(seed), shape)


BATCHES = [
    3 + 2 * sample_normal(seed, row_count, 4)
    for seed, row_count in enumerate([8, 8, 5, 1])
]


def assert_pooled_statistics(stats, inputs, ddof):
    """Asserts that `stats` has the mean and variance of the concatenated `inputs`."""
    values = np.concatenate(inputs).astype(float)
    assert set(stats) == {"mean", "var"}
    assert_allclose(stats["mean"], values.mean(0), atol=1e-5)
    assert_allclose(stats["var"], values.var(0, ddof=ddof), rtol=1e-5)


def compute_hidden_activations(x):
    """Applies a newly initialized BatchNorm and then tanh to `x`, in float64."""
    x = np.asarray(x, float)
    return np.tanh((x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5))


class SingleParamModel(nnx.Module):
    def __init__(self, w):
        self.w = nnx.Param(w)
