"""Runs compiled steps, whole or in part, as the runtime's loops and steppers."""
