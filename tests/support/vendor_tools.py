"""Has ModelOpt and compressed-tensors quantize a folder themselves, and give the values that they mean."""

import contextlib
import copy
import io
import json
import shutil
import warnings

import torch
import transformers

LINEAR = torch.nn.Linear


@contextlib.contextmanager
def _quietly():
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"), torch.no_grad():
        yield


def _load(folder, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).eval()


def modelopt_folder(source, folder, recipe, *, head=None, exported=True, batches=None):
    """Saves a folder as Edge-LLM does with ModelOpt, and gives an fp32 model with its dequantized weights.

    A folder that is not `exported` has 16-bit weights and the quantizers' ranges, as in Edge-LLM 0.4.0.
    `head` is a recipe for that layer. With no `recipe`, only the KV cache is quantized, as it always is.
    """
    with _quietly():
        import modelopt.torch.quantization as mtq
        from modelopt.torch.export import export_hf_checkpoint
        from modelopt.torch.export.quant_utils import get_quant_config

        model, oracle = _load(source, torch.float16), _load(source)
        nothing = {"quant_cfg": [{"quantizer_name": "*", "enable": False}], "algorithm": "max"}
        settings = copy.deepcopy(getattr(mtq, f"{recipe}_CFG")) if recipe else nothing
        settings = mtq.update_quant_cfg_with_kv_cache_quant(settings, mtq.FP8_KV_CFG["quant_cfg"])
        for rule in getattr(mtq, f"{head}_CFG")["quant_cfg"] if head else ():
            if rule["quantizer_name"] in ("*weight_quantizer", "*input_quantizer") and "cfg" in rule:
                name = rule["quantizer_name"].replace("*", "*lm_head.")
                settings["quant_cfg"].append(rule | {"quantizer_name": name, "enable": True})
        batches = batches or [torch.randint(model.config.vocab_size, (2, 16), generator=torch.manual_seed(0))]
        mtq.quantize(model, settings, lambda given: [given(batch) for batch in batches])
        if exported:
            export_hf_checkpoint(model, export_dir=folder)
        else:
            model.save_pretrained(folder)
            (folder / "hf_quant_config.json").write_text(json.dumps(get_quant_config(model)))
        values = model.state_dict()
        for name, module in model.named_modules():
            if isinstance(module, LINEAR) and module.weight_quantizer.is_enabled:
                weights = _unpacked(module) if exported else _simulated(module)
                scales = module.input_quantizer.pre_quant_scale
                oracle.get_submodule(name).weight = torch.nn.Parameter(
                    weights if scales is None else weights * scales.float()
                )
                del values[f"{name}.weight"]
            elif exported and hasattr(module, "weight_scale"):  # one of fused experts' layers, cut out
                *experts, index, part = name.split(".")
                fused = oracle.get_submodule(".".join(experts))
                halves = dict(
                    zip(("gate_proj", "up_proj"), fused.gate_up_proj[int(index)].chunk(2), strict=True)
                )
                halves.get(part, fused.down_proj[int(index)]).copy_(_unpacked(module))
        if oracle.lm_head.weight is not oracle.get_input_embeddings().weight:
            oracle.config.tie_word_embeddings = False
        oracle.load_state_dict(values, strict=False)  # AWQ moves some scales into the norms.
    for file in source.glob("*token*"):
        shutil.copy(file, folder)
    return oracle


def _unpacked(module):
    from modelopt.torch.export.quant_utils import from_quantized_weight, pack_int4_in_uint8
    from modelopt.torch.quantization.qtensor import MXFP8QTensor, NVFP4QTensor

    codes, scales = module.weight.data, module.weight_scale
    if codes.dtype == torch.int8:
        return from_quantized_weight(codes, scales, "int8_sq", torch.float32)
    if codes.dtype == torch.float8_e4m3fn and scales.dtype == torch.uint8:
        return MXFP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scales)
    if codes.dtype == torch.float8_e4m3fn:
        return from_quantized_weight(codes, scales, "fp8", torch.float32)
    if scales.dtype == torch.float8_e4m3fn:
        tensor = NVFP4QTensor(torch.Size([len(codes), 2 * codes.shape[1]]), torch.float32, codes)
        return tensor.dequantize(scale=scales, double_scale=module.weight_scale_2, block_sizes={-1: 16})
    # ModelOpt has no reader for INT4, so these are the values that its writer turns into the same bytes.
    group = codes.shape[1] // scales.shape[1]
    levels = torch.stack([codes.view(torch.int8) << 4 >> 4, codes.view(torch.int8) >> 4], 1).flatten(0, 1)
    values = levels * scales.repeat_interleave(group, 1)
    assert torch.equal(pack_int4_in_uint8(values, scales, group), codes)
    return values


def _simulated(module):
    """Its simulation of the block formats needs a GPU, so those go through its packed tensors."""
    from modelopt.torch.quantization.qtensor import MXFP8QTensor, NVFP4QTensor

    weights, quantizer = module.weight.float(), module.weight_quantizer
    if quantizer.num_bits == (2, 1):
        overall = NVFP4QTensor.get_weights_scaling_factor_2_from_quantizer(quantizer)
        tensor, scales, _ = NVFP4QTensor.quantize(weights, 16, weights_scaling_factor_2=overall)
        return tensor.dequantize(scale=scales, double_scale=overall, block_sizes={-1: 16})
    if quantizer.is_mx_format:
        tensor, scales = MXFP8QTensor.quantize(weights)
        return tensor.dequantize(scale=scales)
    return quantizer(weights)


def compressed_tensors_folder(source, folder, preset):
    """Saves a folder with one of compressed-tensors' presets, and gives the model that it simulates."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    with _quietly():
        model, oracle = _load(source), _load(source)
        apply_quantization_config(
            model, QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
        )
        for name, module in model.named_modules():
            if scheme := getattr(module, "quantization_scheme", None):
                weights, overall = module.weight, getattr(module, "weight_global_scale", None)
                if overall is not None:
                    overall.copy_(generate_gparam(weights.min(), weights.max()))
                groups = weights.unflatten(1, (-1, scheme.weights.group_size or weights.shape[1]))
                scales, zeros = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights, overall)
                module.weight_scale.copy_(scales)
                rounded = fake_quantize(weights, scales, zeros, scheme.weights, global_scale=overall)
                oracle.get_submodule(name).weight.copy_(rounded)
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        for name, weights in model.named_parameters():  # The source is in fp16, so this loses nothing.
            if weights.dtype == torch.float32 and name.endswith(("weight", "bias")):
                weights.data = weights.data.half()
        model.save_pretrained(folder)
        compressor.update_config(folder)
    return oracle
