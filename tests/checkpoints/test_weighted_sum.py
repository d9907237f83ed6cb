import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from emaopt._checkpoints.regions import ScaledArray, get_region_index
from emaopt._checkpoints.source import Contents, Source, StoredLeaf
from emaopt._checkpoints.weighted_sum import WeightedSum


class MultiTermLeaf(StoredLeaf):
    """Stores each row of `terms` as one term, with the scale 0.5."""

    is_averaged = True

    def __init__(self, terms):
        self.terms, self.term_count = terms, len(terms)
        self.shape, self.dtype = terms.shape[1:], terms.dtype

    def read(self, region):
        return [ScaledArray(2 * x[get_region_index(region)], 0.5) for x in self.terms]


def make_source(terms):
    tree = {"w": jax.ShapeDtypeStruct(terms.shape[1:], terms.dtype)}
    return Source("source", lambda: Contents(tree, {("w",): MultiTermLeaf(terms)}))


@pytest.mark.parametrize("term_count", [5, 2, 1])
def test_leaves_with_any_term_count_are_summed(term_count):
    rng = np.random.default_rng(0)
    terms = rng.normal(size=(3, term_count, 7)).astype(np.float32)
    coefficients = rng.uniform(0.5, 1, (2, 3, term_count))

    sources = [make_source(source_terms) for source_terms in terms]
    get_result = WeightedSum(sources, coefficients).compute_results()

    sums = np.einsum("rst,ste->re", coefficients, terms)
    expected = sums / coefficients[:, :, 0].sum(axis=1, keepdims=True)
    assert_allclose([get_result(i)["w"] for i in range(2)], expected, atol=1e-6)
