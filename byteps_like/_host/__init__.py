"""What this host has: processors, network interfaces and addresses."""
