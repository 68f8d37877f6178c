"""Random inputs, and wrappers for PyTorch modules, which the corpus and the benchmarks' workloads share."""

import numpy as np
import torch
from torch import nn

from tests.python.support.arrays import Arrays


def noise(*shape: int, name: str = "input") -> Arrays:
    """Returns a batch of normal noise."""
    return {name: torch.randn(*shape).numpy()}


def tokens(batch: int = 3, length: int = 8, vocabulary: int = 50) -> Arrays:
    """Returns a batch of random tokens, in which the second text is padded."""
    mask = np.ones((batch, length), np.int64)
    mask[1, length - 3 :] = 0
    return {"input_ids": torch.randint(1, vocabulary, (batch, length)).numpy(), "attention_mask": mask}


def settled(module: nn.Module, *shape: int) -> nn.Module:
    """Gives biases, norm gains and, if there is an input shape, running statistics a trained model's uneven values."""
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.dim() == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
        for _ in range(30 if shape else 0):
            module.train()(torch.randn(*shape))
    return module.eval()


class Logits(nn.Module):
    """Wraps a Hugging Face classifier, so that it returns only its logits."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = settled(model)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).logits
