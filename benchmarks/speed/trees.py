"""The parameter shapes of benchmark models, and random pytrees with those shapes."""

from collections.abc import Callable, Iterable

import jax
import numpy as np

type Shapes = list[tuple[int, ...]]


def get_transformer_shapes(width: int, depth: int, vocab_size: int) -> Shapes:
    matrices = [(width, 3 * width), (width, width), (width, 4 * width)]
    matrices.append((4 * width, width))
    block = [*matrices, *(shape[1:] for shape in matrices), *[(width,)] * 4]
    return [(vocab_size, width), (1_024, width), *block * depth, (width,), (width,)]


def get_resnet_50_shapes() -> Shapes:
    kernels, in_channels = [(7, 7, 3, 64)], 64
    for width, depth in ((64, 3), (128, 4), (256, 6), (512, 3)):
        kernels.append((1, 1, in_channels, 4 * width))
        for _ in range(depth):
            kernels += [(1, 1, in_channels, width), (3, 3, width, width)]
            kernels.append((1, 1, width, in_channels := 4 * width))
    norm_shapes = [kernel[-1:] for kernel in kernels] * 2
    return [*kernels, *norm_shapes, (in_channels, 1_000), (1_000,)]


TREES = {
    "300 tiny leaves": [(16, 16)] * 300,
    "ResNet-50": get_resnet_50_shapes(),
    "42M transformer": get_transformer_shapes(512, 8, 32_000),
    "GPT-2 small": get_transformer_shapes(768, 12, 50_257),
    "1,444 leaves": get_transformer_shapes(96, 120, 8_000),
}
GPU_TREES = {"700M transformer": get_transformer_shapes(2_048, 12, 50_257)}


def make_random_tree(shapes: Iterable[tuple[int, ...]]) -> dict[str, jax.Array]:
    rng = np.random.default_rng(0)
    return {
        f"leaf_{i}": jax.device_put(rng.standard_normal(shape, np.float32))
        for i, shape in enumerate(shapes)
    }


def make_tree_cases(
    make_candidates: Callable, tree_names: Iterable[str]
) -> dict[str, Callable]:
    """Returns a case for `compare_candidates` for each of `tree_names`.

    Each case allocates its tree only when called, and passes it to `make_candidates`.
    """
    shapes = TREES | GPU_TREES
    return {
        name: lambda name=name: make_candidates(make_random_tree(shapes[name]))
        for name in tree_names
    }
