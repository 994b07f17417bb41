"""Serve OpenVINO IR models from generated CPU and GPU kernels, and see where devices disagree."""
