"""`twinfer devices`"""

from dataclasses import asdict

from twinfer.service.cli import options
from twinfer.service.cli.terminal import complain, print_json, print_table
from twinfer.service.cli.workers import add_environments, device_listing


def devices(as_json: options.Json = False, ray: options.Ray = None, environments: options.Environments = None) -> None:
    """List the devices of this machine, or of a cluster."""
    add_environments(environments)
    listing = device_listing(ray)
    if as_json:
        print_json({"devices": [asdict(device) for device in listing.devices], "unavailable": listing.unavailable})
        return
    rows = ((d.id, d.name, d.driver, "emulated" if d.emulated else "") for d in listing.devices)
    print_table(["id", "name", "driver", ""], rows)
    for family, reason in listing.unavailable.items():
        complain(f"no {family} devices", reason)
