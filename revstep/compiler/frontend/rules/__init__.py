"""The rules: for each PyTorch call that fuses, the graph that it stands for."""
