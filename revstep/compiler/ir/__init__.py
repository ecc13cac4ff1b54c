"""The typed graph, its table of operations, and the schedule that passes make of it."""
