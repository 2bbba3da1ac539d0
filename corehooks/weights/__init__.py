"""Weight averages and master weights. They use the ops, and know no hook."""
