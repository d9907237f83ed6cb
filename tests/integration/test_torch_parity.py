"""Compares results with PyTorch's. `make test-torch` installs PyTorch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import emaopt

pytestmark = pytest.mark.slow
torch = pytest.importorskip("torch")


@pytest.mark.parametrize("shape", [(8, 3), (4, 3, 5), (4, 3, 5, 6)])
def test_batch_norm_matches_torch_for_100_steps(make_layer, shape):
    torch_class = torch.nn.BatchNorm2d if len(shape) == 4 else torch.nn.BatchNorm1d
    torch_layer = torch_class(3, momentum=0.1)
    optimizer = torch.optim.SGD(torch_layer.parameters(), lr=0.1)
    layer = make_layer(3, axis=1, momentum=0.9, warm_start=False)
    params = {"scale": jnp.ones(3), "bias": jnp.zeros(3)}
    stats = {"mean": jnp.zeros(3), "var": jnp.ones(3)}

    def compute_loss(params, x, stats):
        y, stats = layer(x, stats, params)
        return jnp.sin(y).mean(), (y, stats)

    compute_gradients = jax.jit(jax.grad(compute_loss, (0, 1), has_aux=True))
    for x in np.random.default_rng(0).normal(2, 3, (100, *shape)).astype(np.float32):
        (gradients, input_gradient), (y, stats) = compute_gradients(params, x, stats)
        params = jax.tree.map(lambda p, g: p - 0.1 * g, params, gradients)

        tensor = torch.tensor(x, requires_grad=True)
        expected = torch_layer(tensor)
        optimizer.zero_grad()
        expected.sin().mean().backward()
        optimizer.step()
        assert_allclose(y, expected.detach().numpy(), atol=1e-5)
        assert_allclose(input_gradient, tensor.grad.numpy(), atol=1e-6)
        assert_allclose(stats["mean"], torch_layer.running_mean.numpy(), rtol=1e-5)
        assert_allclose(stats["var"], torch_layer.running_var.numpy(), rtol=1e-5)
    expected = torch_layer.eval()(tensor).detach().numpy()
    assert_allclose(layer(x, stats, params, train=False)[0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("average", "decay", "update_steps"),
    [
        (emaopt.ema(0.9, init="first_update"), 0.9, range(1, 101)),
        (emaopt.polyak(), None, range(1, 101)),
        (emaopt.swa(period=7, start=20), None, range(27, 101, 7)),
    ],
    ids=["ema", "polyak", "swa"],
)
def test_average_matches_torch_averaged_model(average, decay, update_steps):
    model = torch.nn.Linear(3, 1, bias=False)
    average_function = decay and torch.optim.swa_utils.get_ema_multi_avg_fn(decay)
    averaged_model = torch.optim.swa_utils.AveragedModel(
        model, multi_avg_fn=average_function
    )
    trajectory = np.random.default_rng(0).standard_normal((101, 1, 3), np.float32)
    state = average.init(trajectory[0])
    for step in range(1, 101):
        _, state = average.update(None, state, trajectory[step - 1])
        model.weight.data = torch.tensor(trajectory[step])
        if step in update_steps:
            averaged_model.update_parameters(model)
        if step >= update_steps.start:
            expected = averaged_model.module.weight.detach().numpy()
            actual = emaopt.averaged_params(state, trajectory[step])
            assert_allclose(actual, expected, atol=1e-6)


def test_merge_accepts_torch_tensors_and_names_unsupported_leaves():
    def make_checkpoint(value, **arguments):
        return {"weights": {"w": torch.full((2,), value, **arguments)}, "loss": 0.5}

    merged = emaopt.posthoc.merge([make_checkpoint(0.0), make_checkpoint(10.0)])
    assert merged["weights"]["w"].tolist() == [5, 5]
    for arguments in ({"dtype": torch.bfloat16}, {"requires_grad": True}):
        with pytest.raises(
            TypeError, match=r"'weights/w' is a torch.Tensor.*numpy\(\)"
        ):
            emaopt.posthoc.merge([make_checkpoint(0.0, **arguments)] * 2)
    with pytest.raises(TypeError, match=r"'model' is a torch.*Linear"):
        emaopt.posthoc.merge([{"model": torch.nn.Linear(1, 1), "loss": 0.5}] * 2)
