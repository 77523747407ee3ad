"""What the plugins' optimizers share: drift checks, asynchronous steps and resizing."""
