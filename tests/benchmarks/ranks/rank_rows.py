"""A rank that pulls and pushes rows: through `bps.Table`, or through MXNet's own dist_sync."""

import numpy as np
from timing import measure, timed

STEPS = 5  # An iteration times so many steps together.


class Ours:
    def __init__(self, work):
        import byteps_like.numpy as bps
        from byteps_like._tables.registry import drain

        bps.init()
        self.bps, self.rank, self.barrier, self.drain = bps, bps.rank(), bps.barrier, drain

    def stepper(self, ids, gradients, table_rows):
        table = self.bps.Table("rows", gradients.shape[1], "sgd", lr=self.bps.size(), init=0)

        def step():
            rows = table.pull(ids)
            table.push(ids, gradients)
            table.step()
            return lambda: rows[0, 0]

        return step


class PsLite:
    """It gets its ids sorted and its gradients as a row_sparse array, and pays nothing for that."""

    def __init__(self, work):
        import mxnet

        self.mx, self.store = mxnet, mxnet.kv.create("dist_sync")
        self.rank, self.barrier, self.drain = self.store.rank, self.store._barrier, mxnet.nd.waitall

    def stepper(self, ids, gradients, table_rows):
        nd, store, shape = self.mx.nd, self.store, (table_rows, gradients.shape[1])
        store.init(
            0, nd.sparse.row_sparse_array((np.zeros(shape, np.float32), np.arange(table_rows)))
        )
        store.set_optimizer(self.mx.optimizer.SGD(learning_rate=1))
        row_ids, rows = nd.array(ids, dtype="int64"), nd.sparse.zeros("row_sparse", shape)
        pushed = nd.sparse.row_sparse_array((gradients, ids), shape)

        def step():
            store.row_sparse_pull(0, out=rows, row_ids=row_ids)
            rows.wait_to_read()
            store.push(0, pushed)
            return lambda: rows.data[0, 0].asscalar()

        return step


def pulls_and_pushes(library, case, iterations):
    """A case is the number of distinct rows of a rank, their width, and the table's rows."""
    count, width, table_rows = case
    others = np.random.default_rng(library.rank).choice(table_rows - 1, count - 1, replace=False)
    ids = np.append(0, np.sort(others) + 1)
    step, firsts = library.stepper(ids, np.ones((count, width), np.float32), table_rows), []

    def run():
        firsts[:] = [step() for _ in range(STEPS)]
        library.drain()

    for done in range(1, iterations + 1):
        yield [seconds / STEPS for seconds in timed(library, run)]
        assert firsts[-1]() == -2 * (STEPS * done - 1), "a wrong row"


if __name__ == "__main__":
    measure({"ours": Ours, "ps-lite": PsLite}, {"pulls_and_pushes": pulls_and_pushes})
