"""Our optimizers. Knows no hook and no EMA."""
