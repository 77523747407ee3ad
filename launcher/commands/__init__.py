"""The subcommands of `bps`, one module each, and the flags that they share.

A subcommand's module has `add_arguments(parser)`, `main(arguments)`, which returns the exit status,
and `EPILOG`, which ends its help with an example. Defaults stand in brackets in the help.
"""
