"""Keeps the ranks' gradients equal to the whole batch's, whatever the training loop does.

The whole batch's gradient is always the average of the ranks' `grad`, with None as zero. An
exchange replaces each rank's `grad` with that average. Averaging gradients that are already
averaged changes nothing, so the plugin repeats an exchange whenever it is unsure. Lossy compression
is the exception, and so only a step's first exchange is compressed.

The modules, each of which uses only those below it:

    patches           wraps the functions of PyTorch that offer no hook
    averager          follows one optimizer or wrapped module through its steps
    backward_hooks    autograd's hooks, which send each gradient as soon as it is ready
    enrolment         what has been wrapped, so that names and numbers survive a resize
    drift             compares the ranks' weights and learning rates
    download          brings a few numbers from a device, without waiting for it
    manual_gradients  follows a script that assigns `grad` itself
    gradient_access   notices that the script reads a gradient before its average
    consensus         runs the syncs of one process set, and the exchanges that they lead to
    cohort            follows all gradients of a bucket with one record, in the usual step
    outbox            makes operations of gradients, with the small ones in buckets
    decision          what a rank does after a sync, as a pure function
    digests           digests the values of gradients that the script may have edited
    sync_state        what the ranks tell each other in a sync
    gradient          one parameter's gradient, and its state
    snapshot          notices that a tensor has changed
    access_hooks      runs an action when a tensor is next used

## The states of a gradient

Three flags of a `Gradient` give its state. A dash stands for either value.

| State    | local | sent | current | Meaning                                                  |
| -------- | ----- | ---- | ------- | -------------------------------------------------------- |
| idle     | no    | no   | no      | Nothing has happened to it since the last step.          |
| local    | yes   | no   | -       | It holds contributions that no other rank has.           |
| sent     | no    | yes  | -       | Its exchange has begun, and its sync has yet to end.     |
| grown    | yes   | yes  | -       | A pass has added to it since its exchange.               |
| averaged | no    | no   | yes     | The ranks have agreed on it in this step.                |

| From           | Event                                                   | To               |
| -------------- | ------------------------------------------------------- | ---------------- |
| idle, averaged | A backward pass adds to it.                             | local            |
| local          | It is due in a backward pass, or a sync asks for it.    | sent             |
| idle, averaged | A sync finds that another rank has sent its own.        | sent             |
| idle, averaged | A sync finds that the script has made the ranks differ. | local            |
| sent           | It is withdrawn before all ranks have sent theirs.      | local            |
| sent           | A pass adds to it after all ranks have sent theirs.     | grown            |
| sent           | Its sync ends.                                          | averaged         |
| grown          | Its sync ends. Another sync follows at once.            | local            |
| local          | `zero_grad()` drops it.                                 | idle or averaged |
| averaged       | `step()` uses it.                                       | idle             |

A small gradient counts as sent once it is in a bucket, even if that has yet to leave. A bucket is
withdrawn as a whole, so all its gradients then become local.

## Syncs

A *sync* is one small allreduce of each rank's `RankSyncState`, followed by the exchange of every
gradient that any rank has to send. A rank takes part in syncs until it may leave. It comes at one
of four *points* of its step: it reads a `grad`, ends a backward pass, calls `synchronize()`, or
calls `step()`. The last two points are *final*: the rank has no more passes to run.

`decision.decide` gets the least and the greatest value of each field. It applies this table:

| The ranks                                          | Each rank                                   |
| -------------------------------------------------- | ------------------------------------------- |
| have wrapped different parameters                  | raises MismatchError                        |
| have taken different numbers of steps              | raises MismatchError                        |
| differ in having dropped an averaged gradient      | raises MismatchError                        |
| have different gradients or buckets to send        | takes back its buckets, and sends all the   |
|                                                    | gradients singly, with zeros for its gaps   |
| are at different points                            | stays, unless its point is the earliest     |
| are partly final, and have edited averages unalike | raises MismatchError, if anything is sent   |
| include one with a grown gradient                  | stays                                       |
| are all final, and one has got gradients late      | stays, to compare all gradients' values     |
| are all final, and their edited gradients differ   | stays, to average those or, if only some    |
|                                                    | ranks were late, to copy a punctual rank's  |
| the same, but averaging would give a wrong result  | raises MismatchError, unless only rounding  |
|                                                    | makes them differ                           |
| are none of these                                  | leaves                                      |

"All final" also means at the same point of the same optimizer.
"""
