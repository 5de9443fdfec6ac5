"""World models by search in memory: encoders, the latent memory, prediction and planning."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from wormi_ray.search.memory import Memory

__all__ = ["Memory"]


def __getattr__(name: str) -> Any:
    """Import `Memory` lazily, so that loading a recipe doesn't import FAISS."""
    if name not in __all__:
        raise AttributeError(name)
    from wormi_ray.search.memory import Memory

    return Memory
