"""What this host has: processors, GPUs, network interfaces and addresses."""
