"""Runs small graphs on a device to find its faults before a user does."""
