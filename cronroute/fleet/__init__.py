"""The rules for claims, leases and history, written once for every store."""
