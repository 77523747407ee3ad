"""The backend "byteps" of torch.distributed.

Up to PyTorch 2.13 only C++ can subclass its Backend, and the core links against no framework. So
this backend is a subclass of ProcessGroup, which PyTorch takes as the whole group.

Importing the plugin loads only `registration`, and with it `rendezvous`, `replacement`, `guard` and
`trainers`. The other modules import PyTorch's compiler, which is slow, so they wait until a script
makes a group.
"""

BACKEND = "byteps"
