"""The scripts that record the corpus and the MNIST example with PyTorch. The tests only read their results."""
