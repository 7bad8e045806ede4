"""Views of a caller's tensors, as the native module takes them."""

from torch import Tensor, strided

from kvcanary._arguments import expect_tensor

_MOST_AXES = 8
_MOST_REPEATED_BYTES = 2**26


def own_view(name: str, tensor: Tensor, most_axes: int = _MOST_AXES) -> Tensor:
    """An alias, which keeps the memory alive whatever becomes of the caller's tensor."""
    label = f"tensor {name!r}"
    expect_tensor(tensor, label)
    if tensor.layout != strided or tensor.is_nested or tensor.is_quantized:
        raise ValueError(f"{label}: expected a dense tensor, got a sparse, nested or quantized one")
    if tensor.ndim > most_axes:
        raise ValueError(f"{label}: expected at most {most_axes} axes, got shape {list(tensor.shape)}")
    view = tensor.detach()
    held = view.untyped_storage().nbytes()
    last = view.storage_offset() + sum((size - 1) * view.stride(axis) for axis, size in enumerate(view.shape))
    is_cut_short = view.numel() > 0 and (last + 1) * view.element_size() > held
    if is_cut_short or view.nbytes > max(held, _MOST_REPEATED_BYTES):
        raise ValueError(f"{label}: expected memory for its {view.nbytes} bytes, got a storage of {held}")
    return view


def with_two_axes(view: Tensor) -> Tensor:
    return view[(None,) * max(2 - view.ndim, 0)]


def memory_order(view: Tensor) -> list[int]:
    """The permutation that makes a transposed tensor contiguous, and so quick to hash."""
    strides = view.stride()
    return sorted(range(view.ndim), key=lambda axis: -strides[axis])
