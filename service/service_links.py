"""Variables that look like twinfer's options, but come from Kubernetes.

For a Service named `twinfer`, every pod in the namespace gets TWINFER_PORT=tcp://10.0.0.1:8000. One named
`twinfer-grpc` gives TWINFER_GRPC_PORT, and so on. A Service's other variables have names that no option has.
"""


def is_service_link(option: str, value: object) -> bool:
    return option.endswith("port") and isinstance(value, str) and value.startswith(("tcp://", "udp://", "sctp://"))
