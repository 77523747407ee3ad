"""Jobs and checks on several hosts: the launcher's side, and the agent that it starts on each."""
