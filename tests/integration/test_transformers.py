"""`emaopt average` merges distilgpt2 checkpoints that transformers saves and loads."""

import copy

import pytest

from emaopt.cli import main

pytestmark = [pytest.mark.downloads, pytest.mark.filterwarnings("ignore")]
MODEL_NAME = "distilbert/distilgpt2"


def count_tensor_bytes(directory):
    return sum(file.stat().st_size for file in directory.glob("*.safetensors"))


@pytest.mark.parametrize("shard_sizes", [["5GB"] * 3, ["5GB", "60MB", "100MB"]])
def test_output_loads_and_has_the_logits_of_a_float64_mean(
    tmp_path, shard_sizes, request
):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    request.addfinalizer(lambda: torch.set_grad_enabled(True))
    model = AutoModelForCausalLM.from_pretrained(MODEL_NAME)
    mean_model = copy.deepcopy(model).double()
    torch._foreach_zero_(list(mean_model.parameters()))
    for step, shard_size in zip((900, 9_000, 10_000), shard_sizes, strict=True):
        for param, total in zip(
            model.parameters(), mean_model.parameters(), strict=True
        ):
            total += param.add_(0.01 * torch.randn_like(param)).double() / 3
        checkpoint_directory = tmp_path / "run" / f"checkpoint-{step}"
        model.save_pretrained(checkpoint_directory, max_shard_size=shard_size)
        AutoTokenizer.from_pretrained(MODEL_NAME).save_pretrained(checkpoint_directory)

    output_directory = tmp_path / "out"
    main(["average", str(tmp_path / "run"), "-o", str(output_directory), "--last", "3"])
    merged = AutoModelForCausalLM.from_pretrained(output_directory)
    tokenizer = AutoTokenizer.from_pretrained(output_directory)
    tokens = tokenizer("The mean of", return_tensors="pt")
    expected = mean_model(**tokens).logits
    actual = merged.double()(**tokens).logits
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)
    assert (model(**tokens).logits - expected).abs().max() > 0.1
    assert merged.lm_head.weight is merged.transformer.wte.weight
    # Tied weights are stored once, as in the input checkpoints.
    expected_bytes = pytest.approx(count_tensor_bytes(checkpoint_directory), rel=1e-3)
    assert count_tensor_bytes(output_directory) == expected_bytes
