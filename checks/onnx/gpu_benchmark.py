"""Times MiniLM, ResNet-50 and ViT in tenslet and under torch.compile, on a GPU.

The models are exported on the spot with random weights, so it needs no network. A time is the least from a call until
the GPU has finished, with inputs and outputs on the GPU. PyTorch gets the best of its modes, and channels-last images.
A ratio is PyTorch's time over tenslet's. Errors are relative to PyTorch's eager result in full f32.
"""

import argparse
import copy
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from cli import Array, Tenslet, TensletError, relative_error
from exports import Positional, export

Example = Callable[[int], list[Tensor]]
MODES = ["eager", "default", "reduce-overhead"]
# PyTorch's type, tenslet's flag, and the greatest error allowed.
PRECISIONS = {
    "f16": (torch.float16, "--type=f16", 2e-2),
    "bf16": (torch.bfloat16, "--type=bf16", 1e-1),
    "tf32": (torch.float32, "--tf32", 2e-2),
}


def images(batch: int) -> list[Tensor]:
    return [torch.randn(batch, 3, 224, 224)]


def minilm() -> tuple[Positional, Example]:
    def text(batch: int) -> list[Tensor]:
        ids = torch.randint(30522, (batch, 128))
        return [ids, (torch.arange(128) < torch.randint(64, 128, (batch, 1))).long(), torch.zeros_like(ids)]

    config = transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
    network = transformers.BertModel(config, add_pooling_layer=False)
    return Positional(network, ["input_ids", "attention_mask", "token_type_ids"], ["last_hidden_state"]), text


def resnet50() -> tuple[Positional, Example]:
    network = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    # With the initial statistics activations would double at each block, and with unit gains so would errors.
    for name, module in network.named_modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None
            module.weight.data.fill_(0.2 if name.endswith("layer.2.normalization") else 1)
    with torch.no_grad():
        network.train()(*images(4))
    return Positional(network, ["pixel_values"], ["logits"]), images


def vit() -> tuple[Positional, Example]:
    # While tracing, transformers gives "sdpa" a mask of ones, which sends PyTorch to its unfused f32 attention.
    transformers.AttentionInterface.register("unmasked", sdpa_attention_forward)
    config = transformers.ViTConfig(num_labels=1000, attn_implementation="unmasked")
    network = transformers.ViTForImageClassification(config)
    return Positional(network, ["pixel_values"], ["logits"]), images


MODELS = {"minilm": minilm, "resnet50": resnet50, "vit": vit}


def compiled(
    args: argparse.Namespace, module: Positional, inputs: list[Tensor], dtype: torch.dtype
) -> tuple[dict[str, float], Array]:
    """Each mode's best time, and the output."""
    layout = torch.channels_last
    module = copy.deepcopy(module).to(dtype, memory_format=layout)
    inputs = [x.to(dtype, memory_format=layout) if x.is_floating_point() else x for x in inputs]
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.benchmark = True
    best = {}
    for mode in args.modes:
        torch.compiler.reset()
        function = module if mode == "eager" else torch.compile(module, mode=mode, dynamic=False)
        times: list[float] = []
        while len(times) < 10 or sum(times[5:]) < args.time:  # the first calls compile and capture
            start = time.perf_counter()
            output = function(*inputs)[0]
            torch.get_device_module(args.device).synchronize()
            times.append(time.perf_counter() - start)
        best[mode] = min(times)
    return best, output.float().cpu().numpy()


def compare(args: argparse.Namespace, name: str, work: Path) -> list[tuple[float, bool]]:
    """For each batch and precision, the ratio and whether tenslet is right."""
    module, example = MODELS[name]()
    for parameter in module.parameters():
        if parameter.dim() == 1:  # biases of 0 and gains of 1 would be folded away
            parameter += 0.02 * torch.randn_like(parameter)
    export(module, example(2), {name: {0: "batch"} for name in module.inputs}, args.exporter, work / "model.onnx")
    rows = []
    for batch in args.batches:
        arrays = {name: x.numpy() for name, x in zip(module.inputs, example(batch), strict=True)}
        inputs = [torch.from_numpy(x).to(args.device) for x in arrays.values()]
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        want = module.to(args.device)(*inputs)[0].cpu().numpy()
        for precision in args.precisions:
            dtype, flag, tolerance = PRECISIONS[precision]
            tenslet = Tenslet(args, flag)
            error = relative_error(tenslet.run(work / "model.onnx", arrays, work)[module.outputs[0]], want)
            ours = tenslet.best_seconds(work / "model.onnx", work / "in.npz", args.time)
            modes, output = compiled(args, module, inputs, dtype)
            theirs = min(modes.values())
            times = ", ".join(f"{mode} {seconds * 1e3:.3f}" for mode, seconds in modes.items())
            rows.append((theirs / ours, error <= tolerance))
            print(
                f"{name:8} batch {batch:3} {precision:4}  tenslet {ours * 1e3:8.3f} ms, error {error:.1e};  "
                f"{times} ms, error {relative_error(output, want):.1e};  "
                f"ratio {theirs / ours:.2f}{'' if error <= tolerance else '  WRONG'}",
                flush=True,
            )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=["f16"])
    parser.add_argument("--modes", nargs="+", default=MODES, help="of torch.compile, or eager")
    parser.add_argument("--exporter", choices=["dynamo", "torchscript"], default="dynamo")
    parser.add_argument("--time", type=float, default=1, help="seconds of timing for each figure")
    Tenslet.add_arguments(parser, "cuda")
    args = parser.parse_args()
    torch.manual_seed(1)
    rows, failed = [], False
    for name in args.models:
        with tempfile.TemporaryDirectory() as work, torch.no_grad():
            try:
                rows += compare(args, name, Path(work))
            except TensletError as error:
                failed = True
                print(f"{name:8} FAILED: {error}", flush=True)
    if not rows:
        raise SystemExit(1)
    ratios, right = zip(*rows, strict=True)
    print(
        f"PyTorch {torch.__version__}: geometric mean {statistics.geometric_mean(ratios):.2f}, "
        f"median {statistics.median(ratios):.2f}, worst {min(ratios):.2f}"
    )
    raise SystemExit(failed or not all(right))


if __name__ == "__main__":
    main()
