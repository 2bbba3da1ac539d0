"""Recording metrics, reducing them over the ranks, and the standard ones."""
