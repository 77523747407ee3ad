"""What the user has configured: environment variables, and the job's token."""
