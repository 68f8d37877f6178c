"""Workloads, peers, and the scripts behind each figure in the docs."""
