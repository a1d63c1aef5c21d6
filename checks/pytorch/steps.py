"""Trains randomly initialised models for a few steps and evaluates them. It fails if a loss is not finite."""

import argparse
import math
from collections.abc import Callable

import torch
import torchvision

from models import MODELS, Task, classification

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def vit() -> torch.nn.Module:
    module = torchvision.models.VisionTransformer(64, 8, 4, 6, 384, 1536, num_classes=10)
    module.heads.head.reset_parameters()  # it starts at 0, which would make the first gradients 0
    return module


MORE: dict[str, Callable[[], torch.nn.Module]] = {
    "vit": vit,
    "efficientnet": lambda: torchvision.models.efficientnet_b0(num_classes=10),
    "swin": lambda: torchvision.models.swin_t(num_classes=10),
}


def task_of(name: str) -> Task:
    return MODELS[name](False) if name in MODELS else classification(MORE[name](), torch.randn(8, 3, 64, 64))


def drop_repeats(module: torch.nn.Module) -> None:
    """Removes each block that is like the one before it, and so adds only time in the compiler."""
    for blocks in [m for m in module.modules() if isinstance(m, torch.nn.Sequential)]:
        kinds = [(type(block), [p.shape for p in block.parameters()]) for block in blocks]
        for i, (name, _) in enumerate(list(blocks.named_children())):
            if i > 0 and kinds[i][1] and kinds[i] == kinds[i - 1]:
                setattr(blocks, name, torch.nn.Identity())


def train(task: Task, half: bool, compiled: bool) -> None:
    layout = torch.channels_last if half and task.inputs[0].dim() == 4 else torch.preserve_format
    module, inputs = (
        task.module.to(DEVICE, memory_format=layout),
        [t.to(DEVICE, memory_format=layout) for t in task.inputs],
    )
    forward, optimiser = torch.compile(module) if compiled else module, torch.optim.SGD(module.parameters(), lr=1e-3)
    for _ in range(3):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=half):
            output = forward(*inputs)
        loss = task.loss(output.float())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if not math.isfinite(loss.item()):
            raise SystemExit(f"the loss is {loss.item()}")
    with torch.no_grad(), torch.autocast(DEVICE, torch.bfloat16, enabled=half):
        module.eval()(*inputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=[*MODELS, *MORE])
    parser.add_argument("--compile", action="store_true", help="train under torch.compile, in bf16 only")
    args = parser.parse_args()
    for name in args.models:
        for half in [True] if args.compile else [True, False]:
            torch.manual_seed(1)
            task = task_of(name)
            if args.compile:
                torch.compiler.reset()
                drop_repeats(task.module)
            train(task, half, args.compile)
        print("ok", name, flush=True)


if __name__ == "__main__":
    main()
