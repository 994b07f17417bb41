"""The devices that run models."""
