"""The encoder of numeric features and targets."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

# A feature whose values differ by less than this share of their size varies only by rounding.
ROUNDING = {np.dtype(np.float32): 2.0**-21, np.dtype(np.float64): 2.0**-42}
FLOAT32_ERROR = 1e-3  # the most, in standard deviations, that still leaves a feature whole


@dataclass(frozen=True)
class Scaler:
    """Gives each feature mean 0 and variance 1. The model applies it, so batches stay raw."""

    mean: list[float]
    std: list[float]

    @classmethod
    def learn(cls, steps: np.ndarray) -> Self:
        """From float32 or float64 features (N, I)."""
        mean, std = steps.mean(0, dtype=np.float64), steps.std(0, dtype=np.float64)
        spread = steps.max(0).astype(np.float64) - steps.min(0)
        constant = (spread <= ROUNDING[steps.dtype] * abs(mean)) | (std == 0)
        # A large constant has large rounding errors, which its own size brings down.
        return cls(mean.tolist(), np.where(constant, np.maximum(1, abs(mean)), std).tolist())

    @classmethod
    def learn_despite_gaps(cls, steps: np.ndarray, names: list[str]) -> Self:
        """From the values of each column that are not NaN."""
        mean, std = [], []
        for name, column in zip(names, steps.T, strict=True):
            if not (known := column[~np.isnan(column)]).size:
                raise ValueError(f"the training data has no value of {name!r}")
            own = cls.learn(known[:, None])
            mean += own.mean
            std += own.std
        return cls(mean, std)

    def __len__(self) -> int:
        return len(self.mean)

    def joined(self, other: "Scaler") -> "Scaler":
        return Scaler(self.mean + other.mean, self.std + other.std)

    def first(self, count: int) -> "Scaler":
        return Scaler(self.mean[:count], self.std[:count])

    def with_means_in_gaps(self, steps: np.ndarray) -> np.ndarray:
        gaps = np.isnan(steps)
        return np.where(gaps, self.mean, steps) if gaps.any() else steps

    def encode(self, values: np.ndarray) -> np.ndarray:
        """What goes into a batch: the features as they are."""
        return values

    def scale(self, x: Tensor | np.ndarray, dtype: torch.dtype = torch.float64) -> Tensor:
        """Raw features (T, B, I) of any dtype, scaled in `dtype`."""
        if x.ndim != 3 or x.shape[-1] != len(self):
            raise ValueError(f"x must have shape (T, B, {len(self)}), but has {tuple(x.shape)}")
        x = x if isinstance(x, Tensor) else torch.from_numpy(x.astype(np.float64))
        x = (x.cpu() if x.is_mps else x).to(dtype)  # MPS has no float64
        return (x - x.new_tensor(self.mean)) / x.new_tensor(self.std)

    def unscale(self, x: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        x = (x.cpu() if x.is_mps else x).to(dtype)
        return x * x.new_tensor(self.std) + x.new_tensor(self.mean)

    @property
    def needs_float64(self) -> bool:
        """Whether float32 would lose a feature, as it does the seconds of a timestamp."""
        size, std, narrow = np.abs(self.mean), np.array(self.std), torch.finfo(torch.float32)
        error = np.maximum(size * narrow.eps / 2, narrow.tiny)
        return bool(((error > FLOAT32_ERROR * std) | (size + 10 * std > narrow.max)).any())

    def metadata(self) -> dict[str, Any]:
        return {}

    def __str__(self) -> str:
        return f"{len(self):,} feature{'s' * (len(self) != 1)} at each step"
