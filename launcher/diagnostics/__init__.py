"""Finds out what would stop or slow a job, for `bps doctor`, `plan`, `status` and `timeline`.

Each problem is reported as a `findings.Finding`. The modules fall into four groups:

    Before a job:    host, packages, rdma_devices, links, versions
    For `bps plan`:  model, gpu_model, rdma_model, table_model
    From samples:    rank_rules, network_rules, verdict, tables, live_status, metrics
    The report:      summary, report, charts
"""
