"""From a user's step to graphs: tracing, guards, rules and partitioning."""
