"""Runs functions on the ranks of a job in a Ray cluster.

```python
ray.init()
with RayExecutor(num_workers=4) as executor:
    losses = executor.run(train, args=[config])
```
"""

from .._frameworks import require as _require

_require("ray")

from ._executor import RayExecutor

__all__ = ["RayExecutor"]
