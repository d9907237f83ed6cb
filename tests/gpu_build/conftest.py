"""Checks costs against their budgets, and prints all measurements after the tests."""

import pytest
from costs import SCALAR_ALLOWANCE, Cost


@pytest.fixture
def assert_within_budget(record_property):
    def assert_cost_within_budget(cost, budget):
        record_property("measurements", ", ".join(f"{x:.2f}" for x in cost))
        excess = {
            name: f"{actual:.2f} > {limit:.2f}"
            for name, actual, limit in zip(Cost._fields, cost, budget, strict=True)
            if actual > limit + SCALAR_ALLOWANCE
        }
        assert not excess

    return assert_cost_within_budget


def pytest_terminal_summary(terminalreporter):
    lines = sorted(
        f"{report.nodeid.partition('::')[2]}: {measurements}"
        for outcome in ("passed", "failed")
        for report in terminalreporter.getreports(outcome)
        if (measurements := dict(report.user_properties).get("measurements"))
    )
    if lines:
        terminalreporter.section(", ".join(Cost._fields))
        terminalreporter.line("\n".join(lines))
