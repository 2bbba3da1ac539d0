"""The checkpoint folder, for the Trainer, the bridges and the command line alike."""
