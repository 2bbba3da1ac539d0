"""One module for each trainer: `cosmos`, `hf`, `lightning` and `olmo`. Each imports its own."""
