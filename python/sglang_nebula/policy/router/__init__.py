"""What the router decides: admission, placement, leases, the host cache and supervision."""
