"""Policies from JAX functions, and batches as pytrees. Needs the `jax` extra, and no torch."""

from trajkit._state import publish
from trajkit._util.extras import require

require("jax", "jax")

from trajkit.jax._gae import gae  # noqa: E402
from trajkit.jax._policy import JaxPolicy  # noqa: E402
from trajkit.jax._to_jax import to_jax  # noqa: E402

__all__ = ["JaxPolicy", "gae", "to_jax"]

publish(__name__)
