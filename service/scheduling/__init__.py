"""Calls on their way to a device: queues, deadlines and batches."""
