"""Configures JAX, Hypothesis and `--quick` for both the tests and the doctests."""

import hypothesis
import jax

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_num_cpu_devices", 8)
# The default matmul precision of a GPU is lower than float32.
jax.config.update("jax_default_matmul_precision", "float32")

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--quick",
        action="store_true",
        help="skip slow tests, and run one case of each other test",
    )


def pytest_collection_modifyitems(config, items):
    if not config.getoption("quick"):
        return
    first_case_by_test = {}
    for item in items:
        if not item.get_closest_marker("slow"):
            first_case_by_test.setdefault(item.nodeid.partition("[")[0], item)
    items[:] = first_case_by_test.values()
