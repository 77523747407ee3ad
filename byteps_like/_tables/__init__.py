"""Tables: rows that the servers hold and update. `docs/internals/tables.md` has the protocol.

The core stores rows and moves them. This package decides where they go, and when a step is taken.
Each module uses only those below it:

    checkpoint  save_tables and load_tables, with their format in checkpoint_files
    layers      what the plugins' layers need of a table
    table       the public `Table`
    stepping    what the ranks do together in a step, and for a gradient's norm
    room        whether the holders have the memory for a step or a write
    commits     keeps the tables in line with the state of an elastic job
    moving      copies shards to new holders while the job goes on
    registry    the tables of this process, and how the ranks come to agree on them
    gradient    what a rank has pushed since the last step
    arrays      dense arrays as rows, for asynchronous training
    stored      one table on its holders, with the requests that outlive a lost one
    placement   which holders get which shard, as a pure function
    holders     the processes that can hold rows, as the scheduler names them
    pieces      the parts of a shard that scans return
    rules       the update rules, from an optimizer's options
    options     what a table is, from the user's arguments
"""
