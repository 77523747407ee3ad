"""The one private name of JAX that the plugin uses. A test checks what it does."""

from __future__ import annotations

from jax._src.dispatch import runtime_tokens


def forget_failed_callback() -> None:
    """Let this thread's ordered callbacks run again. After one has raised, all later ones fail."""
    runtime_tokens.clear()
