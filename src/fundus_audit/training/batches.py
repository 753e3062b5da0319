"""Stored pixels, or frozen backbones' features, to training batches."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Examples:
    """Some rows of a store, which may be larger than memory, and their grades."""

    inputs: np.ndarray  # uint8 pixels (all images, H, W, 3), or float32 features (all images, F)
    rows: np.ndarray
    grades: np.ndarray

    def batches(self, size: int, shuffle: bool = False) -> Iterator[tuple[Tensor, Tensor]]:
        """Channels-last images in 0..1, or features, with their grades."""
        count = len(self.rows)
        groups = list((torch.randperm(count) if shuffle else torch.arange(count)).split(size))
        if len(groups[-1]) == 1:  # which batch norm cannot learn from
            groups[-2:] = [torch.cat(groups[-2:])]
        for chosen in groups:
            inputs = torch.from_numpy(self.inputs[self.rows[chosen.numpy()]])
            grades = torch.from_numpy(self.grades[chosen.numpy()])
            yield inputs.permute(0, 3, 1, 2) / 255 if inputs.ndim == 4 else inputs, grades

    def channel_statistics(self) -> tuple[Tensor, Tensor]:
        """Each channel's mean and standard deviation."""
        moments = torch.zeros(2, 3, dtype=torch.float64)
        for images, _ in self.batches(16):
            for power in (1, 2):
                moments[power - 1] += (images.double() ** power).mean((2, 3)).sum(0)
        mean, square = moments / len(self.rows)
        return mean, (square - mean**2).clamp_min(1e-6).sqrt()

    def class_weights(self, grades: int) -> Tensor:
        """Inversely proportional to each grade's frequency; an absent grade counts as one image."""
        counts = np.bincount(self.grades, minlength=grades).clip(min=1)
        return torch.tensor(len(self.grades) / (grades * counts), dtype=torch.float32)
