"""The public calls. They check their arguments and choose an executor."""
