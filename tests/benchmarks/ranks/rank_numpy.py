"""One rank of a comparison with Open MPI: rank_numpy.py LIBRARY WORK_FILE.

Both make blocking calls on NumPy arrays, which is the quickest way to call either from Python.
"""

import noise
import numpy as np
from timing import measure, timed


class Ours:
    def __init__(self, work):
        import byteps_like.numpy as bps

        bps.init()
        self.bps, self.rank, self.size, self.barrier = bps, bps.rank(), bps.size(), bps.barrier

    def split(self, tensors):
        return list(tensors)

    def sum(self, tensors):
        push_pull = self.bps.push_pull_inplace
        for tensor in tensors:
            push_pull(tensor, False, "tensor")


class OpenMpi:
    def __init__(self, work):
        from mpi4py import MPI

        assert "Open MPI" in MPI.Get_library_version()
        self.in_place, self.world, self.pieces = MPI.IN_PLACE, MPI.COMM_WORLD, work["pieces"]
        self.rank, self.size, self.barrier = self.world.rank, self.world.size, self.world.Barrier

    def split(self, tensors):
        return [part for one in tensors for part in np.array_split(one, min(self.pieces, len(one)))]

    def sum(self, tensors):
        allreduce, in_place = self.world.Allreduce, self.in_place
        for tensor in tensors:
            allreduce(in_place, tensor)


def sums_in_a_row(library, case, iterations):
    """A case is a number of tensors and their length. It yields the time for one tensor."""
    count, length = case
    table = np.empty((count, length), np.float32)
    tensors = library.split(table)
    for number in range(iterations):
        noise.fill(table, noise.factor_of(library.rank, number))
        yield [seconds / count for seconds in timed(library, lambda: library.sum(tensors))]
        noise.check_sum(table, library.size, number)


if __name__ == "__main__":
    measure({"ours": Ours, "openmpi": OpenMpi}, {"sums_in_a_row": sums_in_a_row})
