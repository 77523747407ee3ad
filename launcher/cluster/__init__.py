"""Runs jobs and checks on several hosts, by directing an agent on each.

Reaching the hosts:  ssh, agent_pool, discovery, network_choice
`bps run`:           job_spec, job, failures, output, terminal
`bps doctor -H`:     doctor
"""
