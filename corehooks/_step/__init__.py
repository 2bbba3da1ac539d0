"""What optimizers, averages and loops share about a step: skips, fused updates and swaps."""
