"""PyTorch tensors over a backend's own memory."""

from typing import Any

import numpy as np

from gpubench.backends.base import Array
from gpubench.errors import Unsupported
from gpubench.model import Shape


def import_torch() -> Any:
    try:
        import torch
    except ImportError as error:
        raise Unsupported(f"This impl needs PyTorch ({error}). Install torch.") from error
    return torch


def as_tensor(raw: Any, shape: Shape, dtype: np.dtype[Any]) -> Any:
    """A NumPy or CuPy array of bytes as a tensor, without a copy."""
    torch = import_torch()
    return torch.from_dlpack(raw).view(getattr(torch, dtype.name)).reshape(shape)


def tensor_bytes(tensor: Any) -> Array:
    """A host copy. It goes by way of bytes, since `Tensor.numpy` refuses bfloat16."""
    raw = tensor.detach().contiguous().reshape(-1).view(import_torch().uint8).cpu().numpy()
    dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
    array: Array = raw.view(dtype).reshape(tuple(tensor.shape))
    return array if tensor.is_cuda else array.copy()
