"""The passes: plain functions from graphs to graphs, and from graphs to schedules."""
