"""A parameter server for data-parallel training.

Import the plugin for your framework: `byteps_like.torch`, `.tensorflow`, `.keras`, `.jax`, `.mxnet`
or `.numpy`. This module itself has only the exceptions.

```python
import byteps_like.torch as bps

bps.init()
optimizer = bps.DistributedOptimizer(optimizer, model.named_parameters())
bps.broadcast_parameters(model.state_dict(), root_rank=0)
```

Then start the script with `bps run -np 4 python train.py`.
"""

from . import _pickled_names
from ._errors import (
    ConfigError,
    Error,
    FrameworkError,
    MismatchError,
    PeerLostError,
    StallError,
    UsageError,
)

__version__ = "0.2.0"

__all__ = [
    "ConfigError",
    "Error",
    "FrameworkError",
    "MismatchError",
    "PeerLostError",
    "StallError",
    "UsageError",
]

_pickled_names.install()
