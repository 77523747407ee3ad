"""The agent: a process that `bps` starts on each host, to run a worker or a server there.

An agent first answers the launcher's questions about its host (main, probes). Then it runs one role
(runner), and at the end it sends that role's recordings (recordings).
"""
