"""A served model's share of the memory pays for every adapter that its engine holds."""

import pytest
from support.random_adapters import save_small_adapter
from support.random_vision_models import save_random_phi4

OPTIONS = {"kv_cache_tokens": 1024, "max_model_len": 256, "max_step_tokens": 64, "quantization": "none"}


@pytest.mark.parametrize("takes_images", [True, False])
def test_a_share_pays_for_adapters_stacked_on_the_vision_lora(start, tmp_path, takes_images):
    """For images, Phi-4-multimodal holds each adapter a second time, added to a copy of its own."""
    phi4 = {"folder": save_random_phi4(tmp_path / "phi4")} | ({} if takes_images else {"max_image_tokens": 0})
    adapters = {name: tmp_path / name for name in ("pirate", "poet")}
    for seed, folder in enumerate(adapters.values()):
        save_small_adapter(folder, seed)
    models = {"plain": phi4, "adapted": phi4 | {"adapters": adapters}}
    server = start(models=models, memory="1GiB", **OPTIONS)
    held, shares = [], []
    for model in server.service.catalog.models:
        body = {"model": model.name, "prompt": "Once", "max_tokens": 1}
        assert server.call("POST", "/v1/completions", body).status == 200
        held.append(list(model.runtime.engine._adapters._sizes.values()))
        shares.append(model.share)
    assert [*map(len, held)] == ([1, 5] if takes_images else [0, 2])
    assert shares[1] - shares[0] == sum(held[1]) - sum(held[0])
