"""The experiments of "Learning to Measure Quantum Neural Networks" (arXiv 2501.05663)."""
