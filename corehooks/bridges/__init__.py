"""One module for each host: `cosmos`, `hf`, `lightning` and `olmo`. Each imports its own."""
